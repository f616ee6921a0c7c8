"""`webseg eval`: scores a model on images with masks or tags."""

import argparse
import json
from typing import Any

from tabulate import tabulate

import webseg_jax
from webseg_jax.cli.arguments import (
    Subparsers,
    add_command_parser,
    add_distributed_arguments,
    add_json_argument,
)
from webseg_jax.cli.inference_arguments import add_inference_arguments, load_model


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "eval",
        summary="score a model on images with masks or tags",
        example="runs/pets VOC2012@val --json",
    )
    add_inference_arguments(parser)
    parser.add_argument(
        "--protocol", default="whole", help="whole (default), or wilson: a 512 px centre crop"
    )
    parser.add_argument("data", metavar="DATA")
    add_class_map_argument(parser)
    parser.add_argument(
        "--keep-near-duplicates",
        action="store_true",
        help="also score the images that are near-duplicates of training images",
    )
    add_json_argument(parser)
    add_distributed_arguments(parser)
    parser.set_defaults(handler=run_eval_command)


def add_class_map_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --class-map, whose values `class_matching.parse_class_map` parses."""
    parser.add_argument(
        "--class-map",
        action="append",
        default=[],
        metavar="DATA_CLASS=MODEL_CLASS",
        help="score a class of the validation data as this model class, or as background; repeatable",
    )


def print_unmatched_classes(scores: dict[str, Any]) -> None:
    for owner, classes in scores["unmatched_classes"].items():
        if classes:
            print(f"only in the {owner}, and scored as background: {', '.join(classes)}")


def run_eval_command(arguments: argparse.Namespace) -> None:
    from webseg_jax.evaluation.class_matching import parse_class_map  # Deferred: `--help` imports no NumPy.

    scores = webseg_jax.evaluate(
        load_model(arguments),
        arguments.data,
        protocol=arguments.protocol,
        class_map=parse_class_map(arguments.class_map),
        keep_near_duplicates=arguments.keep_near_duplicates,
    )
    if arguments.json:
        print(json.dumps(scores))
        return
    if "miou" in scores:
        rows = list(scores["iou"].items())
        headers = ["IoU"]
        mean_score = f"mIoU {scores['miou']:.1f}"
    else:
        rows = [(name, *class_scores.values()) for name, class_scores in scores["presence"].items()]
        headers = ["precision", "recall", "tagged"]
        mean_score = f"mean F1 of presence {scores['f1']:.1f}"
    print(tabulate(rows, ["class", *headers], floatfmt=".1f", disable_numparse=[0]))
    print_unmatched_classes(scores)
    if scores["near_duplicate_count"]:
        print(f"excluded near-duplicates of training images: {scores['near_duplicate_count']}")
    elif scores["near_duplicate_count"] is None:
        print("not checked for near-duplicates of training images")
    protocol = ", ".join(f"{key} {value}" for key, value in scores["protocol"].items())
    print(f"{mean_score} on {scores['images']} images ({protocol})")
