"""The command table, and the parser of a whole command line."""

import argparse
import importlib
from collections.abc import Iterable, Sequence
from typing import NoReturn

from data_prep.errors import UserError
from webseg_jax import __version__

# Each name is a module of `webseg_jax.cli.commands`. `--help` lists them in this order.
COMMANDS = (
    "demo",
    "inspect",
    "learn",
    "review",
    "extend",
    "sweep",
    "predict",
    "export",
    "eval",
    "bench",
    "crawl",
    "sources",
    "caption",
    "grabcut",
    "pack",
    "clean",
)
_OVERRIDE_PREFIX = "--config."


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def _build_parsers(command_names: Iterable[str]) -> tuple[_ArgumentParser, dict[str, _ArgumentParser]]:
    """Returns the top-level parser, and the parser of each command in `command_names`."""
    parser = _ArgumentParser(
        prog="webseg", description="Train a semantic segmenter from web images and tagged photos."
    )
    parser.add_argument("--version", action="version", version=f"webseg {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in command_names:
        importlib.import_module(f"webseg_jax.cli.commands.{name}").add_parser(subparsers)
    return parser, subparsers.choices


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`. The result also has `handler`, and `overrides` with each --config.KEY=VALUE."""
    if not argv or argv[0] not in COMMANDS:
        parser, _ = _build_parsers(COMMANDS)
        parser.parse_args(argv or ["--help"])
        parser.error("the command must be the first argument")
    command = argv[0]
    _, command_parsers = _build_parsers([command])
    parser = command_parsers[command]
    overrides = {}
    other_tokens = []
    tokens = iter(argv[1:])
    for token in tokens:
        if token.startswith(_OVERRIDE_PREFIX) and parser.get_default("config"):
            key, separator, value = token.removeprefix(_OVERRIDE_PREFIX).partition("=")
            if not separator and (value := next(tokens, "--")).startswith("--"):
                parser.error(f"{token} needs a value, as in {token}=VALUE")
            overrides[key] = value
        else:
            other_tokens.append(token)
    return parser.parse_intermixed_args(other_tokens, argparse.Namespace(overrides=overrides))
