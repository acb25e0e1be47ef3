"""Turn a checkpoint into ordinary safetensors, or a folder that transformers or PEFT opens."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from shardoffload.checkpoint.export import Export, saved_weights
from shardoffload.checkpoint.reader import Checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder written by save_checkpoint")
    parser.add_argument("directory", type=Path, help="where to write")
    parser.add_argument("--plain", action="store_true", help="write the module's state_dict, and no config")


def run(arguments: Namespace) -> None:
    checkpoint = Checkpoint.held_open(arguments.checkpoint)
    weights, architecture = saved_weights(checkpoint), checkpoint.manifest["architecture"]
    if arguments.plain or architecture is None:
        export = Export.plain(weights)
    else:
        from shardoffload.integrations import exporting  # transformers is optional.

        export = exporting.arrange_export(exporting.rebuild(architecture, weights), weights)
    export.write(arguments.directory)
    print(f"Exported to {arguments.directory}")
