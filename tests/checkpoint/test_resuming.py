"""A resumed run is the run that was saved, on any number of ranks."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardoffload import AdamW, CheckpointError, Placement, ShardedOffloadModel, load_checkpoint, save_checkpoint
from shardoffload.checkpoint import contents
from tests.checkpoint.runs import OPTIMIZERS, NoisyModel, Run, batch, plain
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, assert_same_weights


def resumes_exactly(path, **options):
    uninterrupted = Run.start(NoisyModel, **options).train(2).save(path).train(3)
    expected = uninterrupted.state()
    assert Run.start(NoisyModel, seed=1, **options).load(path).train(3).state() == expected
    assert uninterrupted.load(path).train(3).state() == expected  # rolling back a live run


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_resuming_is_exact_with_any_optimizer(tmp_path, optimizer):
    run_on_ranks(2, resumes_exactly, tmp_path, optimizer=optimizer)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (3, {"setup": "process-group"}),
        (2, {"setup": "simulated", "compute_dtype": torch.bfloat16}),
        (2, {"compute_dtype": torch.float16, "scaled": True}),
        (2, {"shard_size": 1}),
    ],
)
def test_resuming_is_exact_in_any_setup(tmp_path, size, options):
    run_on_ranks(size, resumes_exactly, tmp_path, **options)


def save_in_small_pieces(path, optimizer):
    with patch.object(contents, "PIECE_BYTES", 100):
        return Run.start(optimizer=optimizer).train(2).save(path).state()


def continues_like_the_reference(path, optimizer, saved, **options):
    run = Run.start(optimizer=optimizer, seed=1, **options).load(path)
    assert run.state() == saved
    run.train(2)

    torch.manual_seed(0)
    reference = TinyModel()
    (stock,) = OPTIMIZERS[optimizer.replace("ours", "adamw")](reference)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(stock, [1, 3], 0.5)
    for step in range(4):
        reference(batch(step, 0, 1)).backward()
        stock.step()
        stock.zero_grad()
        scheduler.step()
    assert_same_weights(run.model, reference)


@pytest.mark.parametrize("optimizer", ["ours", "sgd"])
def test_a_save_from_two_ranks_resumes_on_one_and_three_in_other_placements(tmp_path, optimizer):
    path = tmp_path / "checkpoint"
    saved, _ = run_on_ranks(2, save_in_small_pieces, path, optimizer)
    on_disk = Placement("disk", "disk", "disk", disk_path=tmp_path)
    run_on_ranks(1, continues_like_the_reference, path, optimizer, saved, placement=on_disk)
    run_on_ranks(3, continues_like_the_reference, path, optimizer, saved)
    on_device = Placement("device", "device", "device")
    run_on_ranks(2, continues_like_the_reference, path, optimizer, saved, setup="simulated", placement=on_device)


def switches_adamw(path):
    saved = Run.start(optimizer="adamw").train(2).save(path).state()["optimizers"][0]["state"]
    run = Run.start(optimizer="ours").load(path)
    assert run.state()["optimizers"][0]["state"] == saved
    held = run.model.memory_report().held["cpu", "optimizer"]
    assert run.train(1).load(path).model.memory_report().held["cpu", "optimizer"] == held


def test_our_adamw_resumes_from_the_stock_one_and_holds_its_state_once(tmp_path):
    run_on_ranks(2, switches_adamw, tmp_path)


def save_own_extra(path):
    torch.manual_seed(dist.get_rank())
    save_checkpoint(path, ShardedOffloadModel(TinyModel()), extra={"position": torch.tensor(dist.get_rank())})
    return torch.rand(()).item()


def load_own_extra(path):
    model = ShardedOffloadModel(TinyModel())
    return load_checkpoint(path, model)["position"].item(), torch.rand(()).item()


def test_each_rank_gets_its_own_extra_and_random_state(tmp_path):
    draws = run_on_ranks(2, save_own_extra, tmp_path)
    assert run_on_ranks(2, load_own_extra, tmp_path) == [(0, draws[0]), (1, draws[1])]
    positions, later = zip(*run_on_ranks(3, load_own_extra, tmp_path), strict=True)
    assert positions == (0, 0, 0)
    assert list(later[:2]) == draws


def mostly_frozen(seed=0, changed=False):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(301, 299).requires_grad_(False).bfloat16(), nn.Linear(3, 2))
    if changed:
        module[0].weight[200, [7, 8]] = module[0].weight[200, [8, 7]]
    return module


def save_without_frozen(path):
    model = ShardedOffloadModel(mostly_frozen())
    with torch.no_grad():
        model.module[1].bias.fill_(5)
    save_checkpoint(path, model, frozen=False)


def load_without_frozen(path):
    model = ShardedOffloadModel(mostly_frozen())
    load_checkpoint(path, model)
    assert model.module[1].bias.tolist() == [5, 5]

    other = ShardedOffloadModel(mostly_frozen(changed=True))
    with pytest.raises(CheckpointError, match=r"frozen=False.*0\.weight"):
        load_checkpoint(path, other)
    assert other.module[1].bias.tolist() != [5, 5]


def test_frozen_weights_can_be_left_out_and_are_then_checked(tmp_path):
    run_on_ranks(2, save_without_frozen, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 30_000  # nearly all random state
    for size in (1, 3):
        run_on_ranks(size, load_without_frozen, tmp_path)


def resumes_from_meta(path):
    def on_meta():
        with torch.device("meta"):
            return NoisyModel()

    with pytest.raises(CheckpointError, match="meta device"):
        Run.start(on_meta).save(path)
    expected = Run.start(NoisyModel).train(1).save(path).train(2).state()
    run = Run.start(on_meta).load(path).train(2)
    assert run.state() == expected
    assert run.model.head.weight is run.model.embedding.weight


def test_a_tied_model_built_on_meta_resumes(tmp_path):
    run_on_ranks(2, resumes_from_meta, tmp_path)


def resumes_before_unfreezing(path):
    def start():
        model = ShardedOffloadModel(TinyModel().bfloat16().requires_grad_(False))
        return model, AdamW(model.parameters())

    model, optimizer = start()
    model.requires_grad_(True)(batch(0, 0, 1)).backward()
    optimizer.step()
    save_checkpoint(path, model, optimizer)
    resumed, its_optimizer = start()
    load_checkpoint(path, resumed, its_optimizer)
    assert not any(parameter.requires_grad for parameter in resumed.parameters())
    assert plain([resumed.state_dict(), its_optimizer.state_dict()]) == plain(
        [model.state_dict(), optimizer.state_dict()]
    )


def test_weights_that_were_unfrozen_keep_their_precision(tmp_path):
    run_on_ranks(2, resumes_before_unfreezing, tmp_path)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def keeps_what_lies_beside_the_weights(path):
    def start():
        model, temperature = ShardedOffloadModel(nn.Sequential(Counting(3, 2))), nn.Parameter(torch.ones(2))
        return model, temperature, AdamW([*model.parameters(), temperature])

    model, temperature, optimizer = start()
    (model(torch.ones(3)) * temperature).sum().backward()
    optimizer.step()
    model.module[0].calls = 7
    model.module[0] = torch.compile(model.module[0], backend="eager")
    average = model.module[0].weight.detach() * 0.5
    save_checkpoint(path, model, optimizer, {"average": average})

    resumed, _, its_optimizer = start()
    assert torch.equal(load_checkpoint(path, resumed, its_optimizer)["average"], average.whole())
    assert resumed.module[0].calls == 7
    assert plain(its_optimizer.state_dict()) == plain(optimizer.state_dict())


def test_extra_state_outside_parameters_and_sharded_extras_survive_and_compiling_changes_no_key(tmp_path):
    run_on_ranks(2, keeps_what_lies_beside_the_weights, tmp_path)


def test_named_frozen_weights_can_be_kept(tmp_path):
    model = ShardedOffloadModel(mostly_frozen())
    save_checkpoint(tmp_path, model, frozen=["0.weight"])
    other = ShardedOffloadModel(mostly_frozen(changed=True))
    load_checkpoint(tmp_path, other)
    assert plain(other.state_dict()) == plain(model.state_dict())
    with pytest.raises(CheckpointError, match=r"0\.bias is not the weight that was left out"):
        load_checkpoint(tmp_path, ShardedOffloadModel(mostly_frozen(seed=1)))


def test_a_frozen_weight_is_kept_by_any_of_its_names_and_an_unknown_name_is_refused(tmp_path):
    def frozen(seed):
        torch.manual_seed(0)
        module = TinyModel().requires_grad_(False)
        module.head.weight.add_(seed)
        return ShardedOffloadModel(module)

    save_checkpoint(tmp_path, model := frozen(0), frozen=["head.weight"])
    load_checkpoint(tmp_path, other := frozen(1))
    assert plain(other.state_dict()) == plain(model.state_dict())
    with pytest.raises(CheckpointError, match=r"frozen names head\.wieght"):
        save_checkpoint(tmp_path, model, frozen=["head.wieght"])


def test_a_weight_that_was_trained_and_then_frozen_is_not_left_out(tmp_path):
    run = Run.start().train(1)
    run.model.blocks[0].requires_grad_(False)
    expected = run.save(tmp_path, frozen=False).state()
    assert Run.start().load(tmp_path).state() == expected


def resumes_a_parameter_outside_the_model(path):
    def start(temperature):
        model = ShardedOffloadModel(torch.nn.Linear(2, 2))
        outside = torch.nn.Parameter(temperature)
        return outside, model, torch.optim.SGD([*model.parameters(), outside])

    saved, *run = start(torch.full((2,), 1.0 + torch.distributed.get_rank()))
    save_checkpoint(path, *run)
    loaded, *run = start(torch.zeros(2))
    load_checkpoint(path, *run)
    assert torch.equal(loaded, saved)
    with pytest.raises(CheckpointError, match=r"#0\.2 has shape \[2\] in the checkpoint"):
        load_checkpoint(path, *start(torch.zeros(3))[1:])


def test_a_parameter_outside_the_model_resumes_with_its_optimizer(tmp_path):
    run_on_ranks(2, resumes_a_parameter_outside_the_model, tmp_path)
