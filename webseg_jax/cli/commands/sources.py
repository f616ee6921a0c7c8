"""`webseg sources`: checks that search services respond."""

import argparse

import webseg_jax
from data_prep.errors import UserError
from webseg_jax.cli.arguments import Subparsers, add_command_parser


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "sources",
        summary="check search services live, with three downloads each",
        example="openverse commons",
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="default: commons openverse")
    parser.set_defaults(handler=run_sources_command)


def run_sources_command(arguments: argparse.Namespace) -> None:
    error_messages = webseg_jax.check_sources(arguments.sources)
    for name, error_message in error_messages.items():
        print(f"{name}: {error_message or 'OK'}")
    if failed_sources := [name for name, error_message in error_messages.items() if error_message]:
        raise UserError(f"{' and '.join(failed_sources)} failed; use --source to choose others")
