"""Argument groups and argument types that several commands share."""

import argparse
from typing import Any, TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"


def parse_float_list(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def parse_int_list(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def parse_string_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def select_arguments(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the arguments in `names` that are not None, so that the callee's defaults apply to the rest."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_command_parser(
    subparsers: Subparsers, name: str, *, summary: str, example: str
) -> argparse.ArgumentParser:
    """Adds the parser of `webseg NAME`. `example` is the argument string that ends its help text."""
    return subparsers.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"example:\n  webseg {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --config. The parser then collects each --config.KEY=VALUE in the dict `overrides`."""
    parser.add_argument(
        "--config",
        default="fast",
        metavar="NAME_OR_FILE[:ARGS]",
        help="default: fast; override a key with --config.a.b=VALUE",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_distributed_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags with which `main` initializes the process group before it calls the handler."""
    group = parser.add_argument_group("on every host of a pod or cluster job")
    group.add_argument(
        "--distributed", action="store_true", help="join the process group; detects TPU and Slurm"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address of process 0, if it is not detected"
    )
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="N", help="zero-based")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a work directory, its model/ directory, or hf://OWNER/NAME"
    )
    add_allow_code_argument(parser)


def add_allow_code_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-code", action="store_true", help="import the module:function that the model names"
    )
