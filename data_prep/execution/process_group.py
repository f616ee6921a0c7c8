"""Sharding and all-gather across the processes that run one command. With one process, calls are local.

All processes must make the same calls in the same order, from their main threads.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from data_prep.errors import UserError

T = TypeVar("T")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    process_index: int = 0
    process_count: int = 1
    # Blocks until every process has called it, and returns their values by process index. A value is a
    # number, a string, an array, or a list or dict of values.
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]


_group_stack = [ProcessGroup()]


def get_process_group() -> ProcessGroup:
    return _group_stack[-1]


def set_process_group(group: ProcessGroup) -> None:
    _group_stack[0] = group


@contextlib.contextmanager
def use_single_process() -> Iterator[None]:
    """Within the block, the group contains only this process."""
    _group_stack.append(ProcessGroup())
    try:
        yield
    finally:
        _group_stack.pop()


def map_shards(function: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Calls `function` on one contiguous shard of `items` per process.

    Returns the results ordered by process index. A UserError in any process is raised in all processes.
    """
    group = get_process_group()
    if group.process_count == 1:
        return [function(items)]
    # Rounding up gives the first item to process 0, which `run_on_main_process` relies on.
    start, stop = (
        -(-len(items) * index // group.process_count)
        for index in (group.process_index, group.process_index + 1)
    )
    local_outcome: dict[str, Any]
    try:
        with use_single_process():
            local_outcome = {"result": function(items[start:stop])}
    except UserError as error:
        local_outcome = {"error": str(error)}
    outcomes = group.all_gather(local_outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise UserError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def flat_map_shards(function: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
    """Like `map_shards`, but concatenates the iterables that `function` returns."""
    return list(itertools.chain.from_iterable(map_shards(lambda shard: list(function(shard)), items)))


def run_on_main_process(function: Callable[[], R]) -> R:
    """Calls `function` on process 0, and returns its result in every process."""
    return flat_map_shards(lambda shard: [function() for _ in shard], [None])[0]
