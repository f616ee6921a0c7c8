import sys
import types

import pytest

from data_prep.errors import UserError
from data_prep.storage import files, object_store
from tests.support import fake_object_store


@pytest.mark.parametrize("is_remote", [False, True])
def test_listings_give_relative_names(tmp_directory, bucket, is_remote):
    directory = (bucket if is_remote else tmp_directory) / "data"
    assert object_store.list_directory(directory) == []
    if is_remote:
        fake_object_store.create_directory_placeholder(directory)
    files.write_bytes(directory / "a.txt", b"1")
    files.write_bytes(directory / "data" / "b.txt", b"22")
    assert sorted(object_store.list_directory(directory)) == ["a.txt", "data"]
    assert object_store.list_file_sizes(directory) == {"a.txt": 1, "data/b.txt": 2}


def test_translate_errors_converts_only_gcsfs_errors(monkeypatch):
    class HttpError(Exception):
        pass

    # Importing the real gcsfs takes seconds.
    gcsfs_retry = types.SimpleNamespace(HttpError=HttpError, RETRIABLE_EXCEPTIONS=())
    monkeypatch.setitem(sys.modules, "gcsfs.retry", gcsfs_retry)
    with pytest.raises(UserError, match=r"Anonymous caller, 401.*gcloud"), object_store.translate_errors():
        raise HttpError("Anonymous caller, 401")
    with pytest.raises(KeyError), object_store.translate_errors():
        raise KeyError("name")
