"""`webseg review`: serves the page on which the user corrects a run's training set."""

import argparse
import contextlib

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_allow_code_argument, add_command_parser


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers, "review", summary="check and correct a run's training images", example="runs/pets"
    )
    parser.add_argument("workdir", metavar="DIR", help="the work directory of a finished run")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free port")
    add_allow_code_argument(parser)
    parser.set_defaults(handler=run_review_command)


def run_review_command(arguments: argparse.Namespace) -> None:
    server = webseg_jax.review(arguments.workdir, port=arguments.port, allow_code=arguments.allow_code)
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"open {server.url}")
        print("decisions are saved at once, and the next run applies them; press Ctrl+C to stop", flush=True)
        server.wait()
