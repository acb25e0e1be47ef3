"""The exceptions that callers may want to tell apart."""


class RankError(RuntimeError):
    """Another rank failed, left, is stuck or is doing something else."""


class MemoryBudgetError(MemoryError):
    """The job does not fit the memory or disk that it was given."""


class NonFiniteGradientError(FloatingPointError):
    """A gradient holds inf or NaN, so the step was refused on every rank."""


class CheckpointError(RuntimeError):
    """A save, load or export failed. Whatever checkpoint was on the disk before is still there."""
