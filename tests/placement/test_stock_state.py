"""A stock optimizer whose state does not fit is refused on all ranks, with every weight as it was."""

import pytest
import torch

from shardoffload import MemoryBudgetError, Placement, ShardedOffloadModel
from shardoffload.optim.room import STATE_TENSORS
from tests.ranks import run_on_ranks

OPTIONS = [
    *((kind, {}) for kind in STATE_TENSORS),
    (torch.optim.Adam, {"amsgrad": True}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.RMSprop, {"momentum": 0.9, "centered": True}),
    (torch.optim.SGD, {"momentum": 0.9}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_the_table_says_what_torch_allocates(kind, options):
    weight = torch.nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.ones(2, 3)
    optimizer = kind([weight], **options)
    optimizer.step()
    made = [each for each in optimizer.state[weight].values() if each.shape == weight.shape]
    assert len(made) == STATE_TENSORS[kind](optimizer.param_groups[0])


def is_refused_whole(with_closure):
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(16)))
    model = ShardedOffloadModel(layers, placement=Placement(host_memory="76MiB"))
    weights = list(model.parameters())
    before = [each.whole() for each in weights]
    optimizer = torch.optim.Adam([{"params": weights[:8]}, {"params": weights[8:]}], amsgrad=True)

    def closure():
        model(torch.ones(512)).sum().backward()

    with pytest.raises(MemoryBudgetError, match="weights are unchanged"):
        optimizer.step(closure if with_closure else closure())
    torch.testing.assert_close([each.whole() for each in weights], before, rtol=0, atol=0)
    assert not optimizer.state
    torch.optim.Adam(weights).step()


@pytest.mark.parametrize("with_closure", [False, True])
def test_no_group_is_updated_if_a_later_one_has_no_room(with_closure):
    run_on_ranks(2, is_refused_whole, with_closure)
