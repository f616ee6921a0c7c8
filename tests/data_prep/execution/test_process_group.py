import pytest

from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.execution.process_group import ProcessGroup


@pytest.fixture(autouse=True)
def reset_process_group():
    yield
    process_group.set_process_group(ProcessGroup())


@pytest.mark.parametrize(
    ("item_count", "expected_shards"), [(1, [[0], [], []]), (7, [[0, 1, 2], [3, 4], [5, 6]])]
)
def test_map_shards_assigns_contiguous_shards_starting_at_process_0(item_count, expected_shards):
    for process_index, expected_shard in enumerate(expected_shards):
        process_group.set_process_group(ProcessGroup(process_index, 3))
        assert process_group.map_shards(list, range(item_count)) == [expected_shard]


def test_map_shards_raises_user_error_of_another_process():
    process_group.set_process_group(ProcessGroup(0, 2, lambda value: [value, {"error": "invalid image"}]))
    with pytest.raises(UserError, match="invalid image"):
        process_group.map_shards(list, range(4))
