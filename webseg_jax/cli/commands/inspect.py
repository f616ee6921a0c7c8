"""`webseg inspect`: shows how a dataset is read."""

import argparse
import json
from typing import Any

import webseg_jax
from webseg_jax.cli.arguments import Subparsers, add_command_parser


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "inspect",
        summary="show the layout, classes and skipped files of a dataset",
        example="photos --out photos.html",
    )
    parser.add_argument(
        "data", metavar="DATA", help="a directory or an annotation file, with optional @SPLIT"
    )
    parser.add_argument("--json", dest="print_json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--out", dest="page_path", metavar="PAGE.html", help="also write a page of masks over images"
    )
    parser.set_defaults(handler=run_inspect_command)


def run_inspect_command(arguments: argparse.Namespace) -> None:
    summary = webseg_jax.inspect(arguments.data, arguments.page_path)
    print(json.dumps(summary, indent=1) if arguments.print_json else _format_summary(summary))


def _format_summary(summary: dict[str, Any]) -> str:
    from tabulate import tabulate

    unlabelled_count = sum(tags is None for tags in summary["tags"].values())
    lines = [
        f"layout: {summary['layout']}",
        f"images: {summary['images']}" + (f" ({unlabelled_count} unlabelled)" if unlabelled_count else ""),
    ]
    headers = ["class", "images", "pixels"] if summary["pixels"] else ["class", "images"]
    rows = [
        [name, summary["class_images"].get(name), summary["pixels"].get(name)] for name in summary["classes"]
    ]
    if summary["ignored_pixels"]:
        rows.append(["(ignored)", None, summary["ignored_pixels"]])
    table = tabulate([row[: len(headers)] for row in rows], headers, disable_numparse=[0])
    lines += ["", table, "", f"skipped: {len(summary['skipped'])}"]
    lines += [f"  {file['file']}: {file['reason']}" for file in summary["skipped"]]
    # A file name can hold bytes that are not valid UTF-8.
    return "\n".join(lines).encode(errors="backslashreplace").decode()
