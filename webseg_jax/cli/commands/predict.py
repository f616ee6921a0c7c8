"""`webseg predict`: writes a mask for each image or video frame."""

import argparse
from collections.abc import Sequence

import webseg_jax
from data_prep.errors import UserError, format_list
from webseg_jax.cli.arguments import Subparsers, add_command_parser, add_distributed_arguments
from webseg_jax.cli.inference_arguments import add_inference_arguments, load_model

_MAX_PRINTED_ERRORS = 20


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "predict",
        summary="write a mask for each image or video frame",
        example="runs/pets holiday/ --out masks --overlay",
    )
    add_inference_arguments(parser)
    parser.add_argument("inputs", nargs="+", metavar="IMAGE_VIDEO_OR_DATA")
    parser.add_argument("--out", dest="output_directory", required=True, metavar="DIR")
    parser.add_argument("--overlay", action="store_true", help="also draw each mask over its image")
    parser.add_argument(
        "--format",
        default="model",
        help="model (default): PNG masks; voc: VOC's class indices and layout; coco or yolo: a dataset "
        "for CVAT or Ultralytics",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.0,
        metavar="P",
        help="make a pixel background if the probability of its class is below P, from 0 (default) to 1",
    )
    add_distributed_arguments(parser)
    parser.set_defaults(handler=run_predict_command)


def print_mask_values(classes: Sequence[str]) -> None:
    print("values:", ", ".join(f"{value} {name}" for value, name in enumerate(classes)))


def run_predict_command(arguments: argparse.Namespace) -> None:
    result = webseg_jax.predict(
        load_model(arguments),
        arguments.inputs,
        arguments.output_directory,
        overlay=arguments.overlay,
        format=arguments.format,
        threshold=arguments.threshold,
    )
    mask_count = len(result.masks) - len(result.frame_counts) + sum(result.frame_counts.values())
    if mask_count:
        has_mask_files = arguments.format in ("model", "voc")
        noun = "mask" if has_mask_files else "annotated image"
        print(f"wrote {mask_count} {noun}{'s' * (mask_count > 1)} to {arguments.output_directory}")
        if has_mask_files:
            print_mask_values(result.classes)
    if result.renamed:
        pairs = format_list(f"{image_path} -> {result.masks[image_path]}" for image_path in result.renamed)
        print(f"renamed, because the usual name holds the mask of a different image: {pairs}")
    if result.superseded:
        print(
            f"moved earlier outputs whose input has changed or is unknown: {format_list(result.superseded)}"
        )
    if result.unreadable:
        messages = " | ".join(result.unreadable[:_MAX_PRINTED_ERRORS])
        raise UserError(f"no mask for {len(result.unreadable)} of the inputs: {messages}")
