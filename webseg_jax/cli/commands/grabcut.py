"""`webseg grabcut`: refines coarse masks with GrabCut voting."""

import argparse

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser, add_distributed_arguments


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "grabcut",
        summary="set the pixels of coarse masks with few GrabCut votes to void",
        example="coarse/ --out refined",
    )
    parser.add_argument("data", metavar="DATA", help="images with masks")
    parser.add_argument(
        "--out",
        dest="output_directory",
        required=True,
        metavar="DIR",
        help="the output directory, for a prepared dataset",
    )
    add_distributed_arguments(parser)
    parser.set_defaults(handler=run_grabcut_command)


def run_grabcut_command(arguments: argparse.Namespace) -> None:
    dataset = webseg_jax.grabcut(arguments.data, arguments.output_directory)
    print(
        f"refined {len(dataset)} masks into {arguments.output_directory}; "
        f"its rejected.jsonl lists {len(dataset.rejected_records)} rejected images"
    )
