"""The model and inference flags of `predict` and `eval`."""

import argparse
from typing import TYPE_CHECKING

import webseg_jax
from webseg_jax.cli.arguments import add_model_arguments, parse_float_list, select_arguments

if TYPE_CHECKING:
    from webseg_jax.segmenter import Segmenter


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--scales", type=parse_float_list, metavar="S,S", help="average over these scales, as in 0.75,1,1.25"
    )
    parser.add_argument(
        "--flip", action=argparse.BooleanOptionalAction, help="average with the horizontally flipped image"
    )
    parser.add_argument("--crf", action=argparse.BooleanOptionalAction, help="refine with the dense CRF")
    parser.add_argument(
        "--tile", type=int, metavar="PX", help="for small objects: split larger images into tiles"
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=0,
        metavar="N",
        help="images per device call; default: 0, which selects it from the device's memory",
    )


def load_model(arguments: argparse.Namespace) -> "Segmenter":
    """Loads MODEL, and overrides its inference settings with the flags."""
    model = webseg_jax.load(arguments.model, allow_code=arguments.allow_code).with_batch_size(
        arguments.batch_size
    )
    return model.with_inference(**select_arguments(arguments, "scales", "flip", "crf", "tile"))
