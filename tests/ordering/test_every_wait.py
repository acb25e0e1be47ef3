"""Removing any one wait from the package fails a test in this folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ordering.waits import make_switchable

ROOT = Path(__file__).parents[2]
DEADLINE_SECONDS = 1200


@pytest.mark.slow
@pytest.mark.timeout(DEADLINE_SECONDS + 60)
def test_every_wait_is_needed(tmp_path):
    """With `-s`, it also lists the test that misses each wait. `WAITS_IN=transports` checks only such files."""
    for folder in ("shardoffload", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    waits = make_switchable(tmp_path / "shardoffload", only=os.environ.get("WAITS_IN", ""))
    switches = tmp_path / "switches"
    switches.write_bytes(bytes(len(waits)))

    command = [sys.executable, "-m", "pytest", "-p", "tests.ordering.removing", "--tb=line", "tests/ordering"]
    environment = {**os.environ, "WAIT_SWITCHES": str(switches), "PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=DEADLINE_SECONDS)

    survivors = []
    for wait, outcome in zip(waits, json.loads((tmp_path / "outcome.json").read_text()), strict=True):
        print(f"{wait}\n    {outcome['missed_by']}")
        if not outcome["missed_by"]:
            survivors.append(f"{wait}, which {outcome['reached_by']} tests reach")
    if survivors:
        pytest.fail("\n".join(["No test misses these waits. Write one, or delete the wait.", *survivors]), False)


def test_a_new_wait_is_found_in_any_form(tmp_path):
    waits = ["event.wait", "a.wait_stream", "b().synchronize", "job.result", "wait_for_save", "thread.join", "c.item"]
    others = ["print(c.item(), ', '.join(names))", "meter.waiting('copy')", "self.result = 1", "store.wait(keys)"]
    others.append("stopped.wait(POLL_SECONDS)")
    lines = [*(f"{each}()" for each in waits), "finalize(owner, event.synchronize)", *others]
    (tmp_path / "module.py").write_text("\n".join(lines))
    assert [each.code for each in make_switchable(tmp_path)] == [*waits, "event.synchronize"]
