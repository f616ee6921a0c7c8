"""Normalization of the arguments of public functions."""

import os
from collections.abc import Iterable
from typing import Any


def as_list(value: Any) -> list[Any]:
    """Returns the items of an iterable, or `[value]` for a string, a path or any other single value."""
    is_single_value = isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)
    return [value] if is_single_value else list(value)
