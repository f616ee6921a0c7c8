"""`webseg clean`: deletes cached features and superseded stages."""

import argparse

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "clean",
        summary="empty the caches, and remove a run's superseded stages",
        example="runs/pets",
    )
    parser.add_argument("workdir", nargs="?", metavar="DIR")
    parser.set_defaults(handler=run_clean_command)


def run_clean_command(arguments: argparse.Namespace) -> None:
    print(f"freed {webseg_jax.clean(arguments.workdir) / 1e6:,.0f} MB")
