"""The package logger and progress bars."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

logger = logging.getLogger("webseg")


def track_progress(
    items: Iterable[T], label: str, total: int, initial: int = 0, unit: str = "image"
) -> Iterable[T]:
    """Yields `items`, and advances a progress bar from `initial` to `total`."""
    return create_progress_bar(label, total, initial, unit, items)


def create_progress_bar(
    label: str, total: int, initial: int = 0, unit: str = "image", items: Iterable[T] | None = None
) -> tqdm:
    """Returns a progress bar on standard error. It is shown only if the logger's level includes INFO."""
    return tqdm(
        items,
        label,
        total,
        initial=initial,
        unit=unit,
        leave=False,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        disable=not logger.isEnabledFor(logging.INFO),
    )
