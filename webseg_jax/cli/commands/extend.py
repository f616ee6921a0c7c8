"""`webseg extend`: adds classes to a trained model."""

import argparse
import functools

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser, add_model_arguments
from webseg_jax.cli.commands.learn import add_run_arguments, run_training_workflow


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "extend",
        summary="add classes to a model",
        example="runs/pets rabbit --workdir runs/more-pets",
    )
    add_model_arguments(parser)
    parser.add_argument("classes", nargs="+", metavar="CLASS", help="a new name, or name=query,query")
    add_run_arguments(parser)
    parser.set_defaults(handler=run_extend_command)


def run_extend_command(arguments: argparse.Namespace) -> None:
    workflow = functools.partial(webseg_jax.extend, arguments.model, allow_code=arguments.allow_code)
    run_training_workflow(workflow, arguments)
