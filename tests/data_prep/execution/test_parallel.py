import itertools
import threading

from hypothesis import given
from hypothesis import strategies as st

from data_prep.execution import parallel

SIZES = st.lists(st.integers(0, 12), max_size=30)


@given(SIZES, st.integers(1, 6), st.integers(1, 20))
def test_split_chunks_preserves_items_within_limits(sizes, max_count, max_size):
    chunks = list(parallel.split_chunks(sizes, max_count, int, max_size))
    assert list(itertools.chain(*chunks)) == sizes
    assert all(0 < len(chunk) <= max_count and sum(chunk[:-1]) < max_size for chunk in chunks)


@given(SIZES, st.integers(1, 4))
def test_thread_map_preserves_order(items, chunk):
    assert list(parallel.thread_map(str, items, threads=3, chunk=chunk)) == list(map(str, items))
    assert parallel.map_in_shared_pool(str, items) == list(map(str, items))


@given(SIZES)
def test_thread_map_bounds_size_of_pending_items(sizes):
    pending = {}

    def start_task(index):
        pending[index] = sizes[index]
        return index, list(pending.values())

    results = parallel.thread_map(start_task, range(len(sizes)), 8, get_size=sizes.__getitem__, max_size=10)
    for index, pending_sizes in results:
        assert sum(pending_sizes) <= 10 or len(pending_sizes) == 1
        del pending[index]


def test_weighted_semaphore_blocks_until_capacity_is_free():
    semaphore = parallel.WeightedSemaphore(10)
    events = []

    def reserve_oversized():
        with semaphore.reserve(25):
            events.append("oversized")

    with semaphore.reserve(4), semaphore.reserve(6):
        thread = threading.Thread(target=reserve_oversized)
        thread.start()
        thread.join(timeout=0.05)
        events.append("released")
    thread.join()
    assert events == ["released", "oversized"]
