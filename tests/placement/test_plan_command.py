"""`shardoffload plan` makes the runtime's plan from a config alone."""

import re
import shlex
from pathlib import Path

import peft
import pytest
import torch
import transformers
from humanfriendly import format_size

from shardoffload import AdamW, Placement, ShardedOffloadModel
from shardoffload.cli import main
from shardoffload.cli.plan import saved_bytes
from shardoffload.testing import SimulatedDevice

ROOT = Path(__file__).parents[2]
EXAMPLES = re.findall(
    r"```console\n\$ shardoffload (.*?)(?<!\\)\n(.*?)```", (ROOT / "docs/placement.md").read_text(), re.S
)


def small_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 6, "vocab_size": 100}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, use_cache=False, **sizes))


@pytest.mark.parametrize("example", range(3))
def test_the_docs_show_what_it_prints(example, capsys, monkeypatch):
    command, output = EXAMPLES[example]
    monkeypatch.chdir(ROOT)
    main(shlex.split(command.replace("\\\n", "")))
    assert capsys.readouterr().out == output


def test_405_billion_parameters_on_1024_ranks(capsys):
    options = "--ranks 1024 --device-memory 80GB --host-memory 900GiB --activation-checkpointing"
    main(["plan", str(ROOT / "docs/configs/llama-405b.json"), *options.split()])
    assert re.match(r"405,853,388,800 parameters.*It fits", capsys.readouterr().out, re.S)


@pytest.mark.parametrize("lora", [False, True])
def test_it_prints_what_a_real_run_holds_and_moves(lora, tmp_path, capsys):
    small_llama().bfloat16().save_pretrained(tmp_path)
    options = ["--lora-rank", "4"] * lora
    main(["plan", str(tmp_path), "--sequence-length", "8", *options])
    printed = capsys.readouterr().out

    def adapt(module):
        return peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules="all-linear")) if lora else module

    placement = eval(re.search(r"Placement\(.*\)", printed)[0], {"Placement": Placement})
    model = ShardedOffloadModel.from_pretrained(
        tmp_path, prepare=adapt, device=SimulatedDevice(), compute_dtype=torch.bfloat16, placement=placement
    )
    optimizer, tokens = AdamW(each for each in model.parameters() if each.requires_grad), torch.ones(1, 8).long()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    held, moved = model.memory_report().held, model.step_summary().bytes
    rows = {kind: held["cpu", kind] for kind in ("params", "masters", "grads", "optimizer")}
    for name, nbytes in (rows | {"host to GPU": moved["to_device"], "GPU to host": moved["to_host"]}).items():
        assert re.search(rf"^{name} +{format_size(nbytes, binary=True)}$", printed, re.M), printed


def test_the_estimate_of_activations_is_near_what_autograd_saves():
    model, saved = small_llama().bfloat16(), {}
    weights = {each.data_ptr() for each in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.model(torch.ones(2, 32).long())
    actual = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert saved_bytes(model.config, 64, itemsize=2, checkpointing=False) == pytest.approx(actual, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--host-memory 64GiB", "It does not fit.*would fit with host_memory='120GiB'"),
        ("--device-memory 8GB", r"It does not fit.*would fit with device_memory='\d+GiB'"),
        ("--host-memory lots", "not a size"),
        ("--device-memory auto", "Give its size"),
        ("--gpu abacus", "not one of H200.*--tflops"),
        ("--ranks 6 --shard-size 4", "must be a multiple"),
    ],
)
def test_it_says_what_is_wrong(options, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", str(ROOT / "docs/configs/llama-8b.json"), *options.split()])
