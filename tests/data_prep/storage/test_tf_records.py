import struct

import pytest

from data_prep.errors import UserError
from data_prep.storage import tf_records


@pytest.mark.parametrize("byte_count", [5, 12, 30])
def test_iterate_examples_rejects_truncated_record(tmp_directory, byte_count):
    path = tmp_directory / "a.tfrecord"
    path.write_bytes((struct.pack("<QI", 20, 0) + bytes(24))[:byte_count])
    with pytest.raises(UserError, match="truncated"):
        list(tf_records.iterate_examples(path))
