"""`webseg demo`: trains on synthetic images."""

import argparse
import shlex

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser
from webseg_jax.cli.commands.learn import print_run_results


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "demo",
        summary="train a model on a small synthetic dataset",
        example="--workdir runs/demo",
    )
    parser.add_argument("--workdir", default="runs/demo", metavar="DIR", help="default: %(default)s")
    parser.set_defaults(handler=run_demo_command)


def run_demo_command(arguments: argparse.Namespace) -> None:
    print_run_results(webseg_jax.demo(arguments.workdir), arguments.workdir)
    workdir = shlex.quote(arguments.workdir)
    print(f"try:    webseg predict {workdir} {workdir}/world/val --out {workdir}/masks --overlay")
