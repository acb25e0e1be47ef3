"""The parts of `launch/finetune.py`."""


class JobError(Exception):
    """Something for the user to put right. It is printed as a message, without a traceback."""
