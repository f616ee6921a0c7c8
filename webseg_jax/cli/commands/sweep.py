"""`webseg sweep`: trains one model for each point of a config's sweep."""

import argparse
import os

from tabulate import tabulate

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser
from webseg_jax.cli.commands.learn import add_run_arguments, get_config_overrides, get_run_options


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "sweep",
        summary="run the sweep of a config",
        example="--config sweep_fast --data photos --val scored --workdir W",
    )
    parser.add_argument("classes", nargs="*", metavar="CLASS", help="as for learn")
    parser.add_argument(
        "--index", type=int, metavar="N", help="run only this point, zero-based; --dry-run lists the points"
    )
    add_run_arguments(parser)
    parser.set_defaults(handler=run_sweep_command)


def run_sweep_command(arguments: argparse.Namespace) -> None:
    rows = webseg_jax.sweep(
        arguments.classes,
        config=arguments.config,
        overrides=get_config_overrides(arguments),
        index=arguments.index,
        **get_run_options(arguments),
    )
    summary_rows = [{key: value for key, value in row.items() if key != "iou"} for row in rows]
    print(tabulate(summary_rows, "keys", floatfmt=".4g"))
    if rows and not arguments.dry_run:
        print("table:", os.path.join(arguments.workdir, "sweep.csv"))
        print("plot: ", os.path.join(arguments.workdir, "sweep.svg"))
