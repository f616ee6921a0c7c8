"""`webseg learn`: trains a model. `extend` and `sweep` share its flags and its output."""

import argparse
import os
import shlex
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

import webseg_jax
from webseg_jax.cli.arguments import (
    Subparsers,
    add_command_parser,
    add_config_argument,
    add_distributed_arguments,
    select_arguments,
)
from webseg_jax.cli.commands.crawl import add_crawl_arguments, print_attribution
from webseg_jax.cli.commands.eval import add_class_map_argument, print_unmatched_classes

_STAGE_COLUMNS = ("seconds", "images", "rejected", "old", "new", "miou", "f1")


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers, "learn", summary="train a model", example="cat dog --workdir runs/pets"
    )
    parser.add_argument(
        "classes", nargs="*", metavar="CLASS", help="a name, or name=query,query; default: all in the data"
    )
    add_run_arguments(parser)
    parser.set_defaults(handler=run_learn_command)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="output directory for the model, report and stages"
    )
    parser.add_argument(
        "--data", action="append", default=[], help="images, tagged or not: PATH or PATH@SPLIT; repeatable"
    )
    parser.add_argument(
        "--masks",
        action="append",
        default=[],
        metavar="DATA",
        help="images with true or corrected masks, to train on; repeatable",
    )
    add_crawl_arguments(parser)
    parser.add_argument("--val", metavar="DATA", help="images with masks or tags, used only for evaluation")
    add_class_map_argument(parser)
    add_config_argument(parser)
    parser.add_argument("--until", metavar="STAGE", help="stop after this stage")
    parser.add_argument(
        "--redo", action="append", default=[], metavar="STAGE", help="discard this stage's cached output"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the stages and estimate disk usage")
    add_distributed_arguments(parser)


def get_config_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the --config.KEY=VALUE overrides, and the crawl flags as overrides of `crawl.*`."""
    crawl_flags = select_arguments(arguments, "per_class", "licences")
    return {f"crawl.{key}": value for key, value in crawl_flags.items()} | arguments.overrides


def get_run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments that `learn`, `extend` and `sweep` share."""
    from webseg_jax.evaluation.class_matching import parse_class_map  # Deferred: it imports NumPy.

    options = select_arguments(
        arguments, "workdir", "data", "masks", "sources", "val", "exclude", "until", "redo", "dry_run"
    )
    return options | {"class_map": parse_class_map(arguments.class_map)}


def run_learn_command(arguments: argparse.Namespace) -> None:
    run_training_workflow(webseg_jax.learn, arguments)


def run_training_workflow(workflow: Callable[..., dict[str, Any]], arguments: argparse.Namespace) -> None:
    config = webseg_jax.load_config(arguments.config, get_config_overrides(arguments))
    results = workflow(arguments.classes, config=config, **get_run_options(arguments))
    if arguments.dry_run:
        _print_dry_run(results)
    else:
        print_run_results(results, arguments.workdir)


def _print_dry_run(results: dict[str, Any]) -> None:
    rows = [(stage["name"], "done" if stage["reused"] else "would run") for stage in results["stages"]]
    print(tabulate(rows, tablefmt="plain"))
    workdir_gb = results["disk"]["workdir"] / 1e9
    cache_gb = results["disk"]["cache"] / 1e9
    print(
        f"disk: about {workdir_gb:.1f} GB in the work directory, "
        f"and up to {cache_gb:.1f} GB of cached features"
    )


def print_run_results(results: dict[str, Any], workdir: str) -> None:
    stages = results["stages"]
    columns = [column for column in _STAGE_COLUMNS if any(column in stage for stage in stages)]
    rows = [[stage["name"], *(stage.get(column) for column in columns)] for stage in stages]
    print(tabulate(rows, ["stage", *columns], floatfmt=".1f"))
    if "miou" in results:
        print(f"mIoU:   {results['miou']:.1f} on {results['images']} held-out images")
    if "f1" in results:
        print(f"F1:     {results['f1']:.1f} for the tags of {results['images']} held-out images")
    if "unmatched_classes" in results:
        print_unmatched_classes(results)
    if "earlier_model" in results:
        print(f"earlier model: {os.path.join(workdir, results['earlier_model'])}")
    if results["finished"]:
        print(f"model:  {os.path.join(workdir, 'model')}")
        print(f"review: webseg review {shlex.quote(workdir)}")
    print(f"report: {os.path.join(workdir, 'report.html')}")
    if "crawl" in results:
        print_attribution(results["crawl"], os.path.join(workdir, "crawl"))
        if any(stage["name"] == "negatives" and stage.get("images") for stage in results["stages"]):
            print(f"credit: {os.path.join(workdir, 'negatives', 'attribution.csv')}, for crawled negatives")
