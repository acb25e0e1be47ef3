"""Fine-tunes a causal language model, sharded over the ranks and offloaded to the host.

    torchrun --nproc-per-node 2 launch/finetune.py --model NAME --data FILE --output FOLDER

The same command resumes an interrupted run. See docs/finetune.md.
"""

import sys
from argparse import Namespace
from contextlib import nullcontext

from finetuning import JobError
from finetuning.data import load_data
from finetuning.job import Job, StopSignals
from finetuning.loading import load_model
from finetuning.options import parse_options
from finetuning.progress import Progress
from finetuning.saving import Output
from finetuning.training import Trainer

from shardoffload import CheckpointError, MemoryBudgetError, RankError


def finetune(options: Namespace, job: Job) -> int:
    """Returns the exit status. Data and output come first, so a mistake shows before the model loads."""
    data = load_data(options, job)
    if not options.output:
        job.say("There is no --output, so nothing will be saved.")

    with Output(options, data, job) if options.output else nullcontext() as output:
        trainer = Trainer(load_model(options), data, options, job)
        if output:
            output.resume(trainer)
        if trainer.steps_done >= options.steps:
            job.say("Nothing is left to train. Raise --steps to go on, or choose a new --output.")
        elif stop_signal := train(trainer, output, options, job):
            job.say(f"Stopped by a signal after step {trainer.steps_done}. The same command resumes.")
            return 128 + stop_signal
        if output:
            output.export(trainer)
    return 0


def train(trainer: Trainer, output: Output | None, options: Namespace, job: Job) -> int | None:
    """Runs the remaining steps, and returns the signal that cut them short, if one did."""

    def due(every: int) -> bool:
        return trainer.steps_done % every == 0 or trainer.steps_done == options.steps

    with StopSignals(job, enabled=output is not None) as signals, Progress(trainer, job) as progress:
        if trainer.can_evaluate and trainer.steps_done == 0:
            progress.log_evaluation(trainer.evaluate())
        while trainer.steps_done < options.steps:
            progress.advance(trainer.step())
            if due(options.log_every):
                progress.log_training()
            stop_signal = signals.received_by_any_rank()
            if output and (stop_signal or due(options.save_every)):
                output.save(trainer)
            if stop_signal:
                return stop_signal
            if trainer.can_evaluate and due(options.eval_every):
                progress.log_evaluation(trainer.evaluate())
    return None


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    job = Job(options.timeout, options.device)
    try:
        return finetune(options, job)
    except (JobError, CheckpointError, MemoryBudgetError, RankError) as error:
        sys.stderr.write(f"rank {job.rank}: error: {error}\n")  # One write, so the ranks' lines stay whole.
        return 1


if __name__ == "__main__":
    sys.exit(main())
