"""A checkpoint holds the accelerator's own random state."""

from tests.accelerator.support import on_accelerators
from tests.checkpoint.runs import NoisyModel, Run


@on_accelerators(1, 2)
def test_resuming_with_dropout_is_exact(setup, tmp_path):
    uninterrupted = Run.start(NoisyModel, setup=setup).train(1).save(tmp_path).train(2)
    expected = uninterrupted.state()
    resumed = Run.start(NoisyModel, setup=setup, seed=1).load(tmp_path).train(2)
    assert resumed.state() == expected
