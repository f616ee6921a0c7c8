"""`webseg caption`: generates a caption for each image."""

import argparse
import os

import webseg_jax
from data_prep.language.settings import CaptionSettings
from webseg_jax.cli.arguments import (
    Subparsers,
    add_command_parser,
    add_distributed_arguments,
    select_arguments,
)


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers, "caption", summary="describe each image in a sentence", example="photos --out captioned"
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument(
        "--out",
        dest="output_directory",
        required=True,
        metavar="DIR",
        help="for captions.jsonl and a prepared dataset",
    )
    parser.add_argument(
        "--model", metavar="NAME_OR_DIR", help=f"an image-to-text model; default: {CaptionSettings.model}"
    )
    parser.add_argument("--captions", metavar="FILE", help="JSON Lines with `image` and `caption`, to reuse")
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        help=f"maximum tokens per caption; default: {CaptionSettings.max_new_tokens}",
    )
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help=f"images per batch; default: {CaptionSettings.batch_size}"
    )
    add_distributed_arguments(parser)
    parser.set_defaults(handler=run_caption_command)


def run_caption_command(arguments: argparse.Namespace) -> None:
    settings = select_arguments(arguments, "model", "tokens", "batch_size")
    dataset = webseg_jax.caption(arguments.data, arguments.output_directory, arguments.captions, **settings)
    message = f"wrote {len(dataset)} captions to {os.path.join(arguments.output_directory, 'captions.jsonl')}"
    if dataset.rejected_records:
        message += f"; rejected.jsonl lists {len(dataset.rejected_records)} unreadable images"
    print(message)
