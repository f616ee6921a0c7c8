"""`webseg export`: serializes a model's prediction function."""

import argparse
import pathlib

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser, add_model_arguments
from webseg_jax.cli.commands.predict import print_mask_values


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "export",
        summary="write a model as one ONNX or StableHLO file that runs without webseg",
        example="runs/pets --out pets.onnx",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--out", dest="output_path", required=True, metavar="FILE", help="a new file: NAME.onnx or NAME.jax"
    )
    parser.set_defaults(handler=run_export_command)


def run_export_command(arguments: argparse.Namespace) -> None:
    from webseg_jax.exporters import select_exporter  # Deferred, so that `--help` does not import JAX.

    exporter = select_exporter(pathlib.PurePath(arguments.output_path).suffix)
    model = webseg_jax.load(arguments.model, allow_code=arguments.allow_code)
    webseg_jax.export(model, arguments.output_path)
    print(f"wrote {arguments.output_path}; {exporter.usage}")
    print_mask_values(model.classes)
