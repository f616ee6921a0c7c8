"""UserError, and helpers that check input and format error messages."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class UserError(Exception):
    """Invalid input. The message is one line that names the cause and the fix."""


def require(condition: bool, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    """Raises a UserError that names `key` unless `value` is one of `choices`."""
    choices = list(choices)
    require(value in choices, f"unknown {key} {value!r}; {format_suggestion(value, choices)}")


def capture_user_error(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R | UserError:
    """Returns the result of `function(*args, **kwargs)`, or the UserError that it raises.

    Use it to decode many files and collect the failures. The returned error has no traceback or cause,
    which would keep the file's contents in memory.
    """
    try:
        return function(*args, **kwargs)
    except UserError as error:
        return UserError(str(error))


@contextlib.contextmanager
def wrap_parse_errors(message: str) -> Iterator[None]:
    """Converts the exceptions that malformed values cause to a UserError.

    `{}` in `message` is replaced by the original exception.
    """
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(message.replace("{}", repr(error)[:120])) from error


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns the hint for an unknown `name`: the most similar choice, or else the list of choices."""
    choices = list(choices)
    if close_matches := difflib.get_close_matches(name, choices, n=1):
        return f"did you mean {close_matches[0]!r}?"
    return f"choose from {format_list(choices, limit=25)}"


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Joins the first `limit` items with commas, and appends the number of omitted items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
