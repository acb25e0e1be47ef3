"""Users can see where a step's time and bytes go."""

import torch

import shardoffload
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, call_model, wrap_with_reference


def profiled_step():
    model, _ = wrap_with_reference(TinyModel(), "simulated")
    optimizer = shardoffload.AdamW(model.parameters())
    model.step_summary()
    with torch.profiler.profile() as profile:
        call_model(model, 0, 0).backward()
        optimizer.step()
    summary = model.step_summary()
    assert list(summary.seconds) == ["compute", "gather", "reduce", "copy", "update", "agree"]
    assert all(summary.seconds[part] > 0 for part in ("compute", "gather", "reduce", "copy", "agree"))
    assert all(summary.bytes.values())
    assert all(part in str(summary) for part in (*summary.seconds, *summary.bytes))
    assert not any(model.step_summary().bytes.values())
    return {event.name for event in profile.events()}


def test_the_summary_and_the_profiler_name_each_wait():
    for names in run_on_ranks(2, profiled_step):
        assert names >= {f"shardoffload::{part}" for part in ("gather", "reduce", "copy", "agree")}
