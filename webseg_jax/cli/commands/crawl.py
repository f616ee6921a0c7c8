"""`webseg crawl`: searches the web and downloads images. `learn` shares its source flags."""

import argparse
import dataclasses
import os
from typing import Any

import webseg_jax
from data_prep.crawl.settings import CrawlSettings
from webseg_jax.cli.arguments import Subparsers, add_command_parser, parse_string_list, select_arguments


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "crawl",
        summary="search the web, and download images of each class",
        example="cat dog --out web --preview",
    )
    parser.add_argument("classes", nargs="+", metavar="CLASS", help="a name, or name=query,query")
    parser.add_argument(
        "--out",
        dest="output_directory",
        required=True,
        metavar="DIR",
        help="for the images and their attributions",
    )
    add_crawl_arguments(parser)
    parser.add_argument("--preview", action="store_true", help="show the queries and 20 images per class")
    parser.add_argument(
        "--expand",
        action=argparse.BooleanOptionalAction,
        help="search for synonyms and hyponyms if a class's own queries have too few results; "
        f"default: {_format_switch(CrawlSettings.expand)}",
    )
    parser.add_argument(
        "--explicit-filter",
        action=argparse.BooleanOptionalAction,
        help="reject explicit images with an image-text model; "
        f"default: {_format_switch(CrawlSettings.explicit_filter)}",
    )
    parser.add_argument(
        "--explicit-filter-weights", metavar="NAME_OR_DIR", help="that model's repository or local directory"
    )
    parser.add_argument(
        "--side",
        type=int,
        metavar="PX",
        help=f"downscale images whose longer side exceeds this; default: {CrawlSettings.side}",
    )
    for name, value_type, description in (
        ("connections", int, "concurrent connections per host"),
        ("rate", float, "requests per second per host"),
        ("megabits", float, "megabits per second per host"),
    ):
        parser.add_argument(
            f"--{name}",
            type=value_type,
            metavar="N",
            help=f"{description}; 0 disables the limit, for your own servers; "
            f"default: {getattr(CrawlSettings, name):g}",
        )
    parser.set_defaults(handler=run_crawl_command)


def _format_switch(is_enabled: bool) -> str:
    return "on" if is_enabled else "off"


def add_crawl_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `crawl` shares with `learn`, `extend` and `sweep`."""
    parser.add_argument(
        "--source",
        dest="sources",
        action="append",
        default=[],
        metavar="SOURCE",
        help="commons, openverse, flickr, searxng:URL or folder:DIR; repeatable; default: the first two",
    )
    parser.add_argument(
        "--per-class",
        type=int,
        metavar="N",
        help=f"web images to download per class; default: {CrawlSettings.per_class}",
    )
    parser.add_argument(
        "--licence",
        "--license",
        dest="licences",
        type=parse_string_list,
        metavar="A,B",
        help="use only web images with these licences, as in by,cc0 or commercial,modification",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="DATA",
        help="exclude web images that are near-duplicates of these",
    )


def print_attribution(summary: dict[str, Any], crawl_directory: str) -> None:
    print(f"credit: {os.path.join(crawl_directory, 'attribution.csv')}", *summary["notices"], sep="\n")


def run_crawl_command(arguments: argparse.Namespace) -> None:
    setting_names = [field.name for field in dataclasses.fields(CrawlSettings) if field.name in arguments]
    settings = select_arguments(arguments, *setting_names)
    summary = webseg_jax.crawl(
        arguments.classes,
        arguments.output_directory,
        arguments.sources,
        arguments.exclude,
        arguments.preview,
        **settings,
    )
    for name, class_summary in summary["classes"].items():
        print(f"{name}: {class_summary['images']} images; queries: {', '.join(class_summary['queries'])}")
        if class_summary["ambiguous"]:
            print(f"  the name is ambiguous and is not expanded; add phrases, as in {name}=PHRASE,PHRASE")
        if rejection_counts := class_summary["left_out"]:
            print(
                "  rejected:", "; ".join(f"{reason} ({count})" for reason, count in rejection_counts.items())
            )
    if arguments.preview:
        print(f"see:    {os.path.join(arguments.output_directory, 'preview.html')}")
    print_attribution(summary, arguments.output_directory)
