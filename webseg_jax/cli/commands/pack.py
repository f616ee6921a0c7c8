"""`webseg pack`: writes a dataset as TFDS shards."""

import argparse

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers, "pack", summary="write a dataset as shards that TFDS opens", example="photos --out packed"
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument(
        "--out", dest="output_directory", required=True, metavar="DIR", help="read it again as tfds:DIR"
    )
    parser.set_defaults(handler=run_pack_command)


def run_pack_command(arguments: argparse.Namespace) -> None:
    image_count = webseg_jax.pack(arguments.data, arguments.output_directory)
    print(f"packed {image_count} images; read them as tfds:{arguments.output_directory}")
