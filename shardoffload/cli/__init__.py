"""The `shardoffload` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Sequence

from shardoffload.cli import export, inspect, plan
from shardoffload.errors import CheckpointError

SUBCOMMANDS = {"plan": plan, "inspect": inspect, "export": export}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="shardoffload", description="Tools that need one process and no GPU.")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        SUBCOMMANDS[arguments.subcommand].run(arguments)
    except (CheckpointError, OSError) as error:
        parser.exit(1, f"shardoffload {arguments.subcommand}: {error}\n")
    except ModuleNotFoundError as error:
        if error.name not in ("transformers", "peft"):
            raise
        parser.exit(1, f"shardoffload {arguments.subcommand} needs {error.name}. Install shardoffload[transformers].\n")
