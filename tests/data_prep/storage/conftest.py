import pytest

from tests.support import fake_object_store


@pytest.fixture
def bucket(tmp_directory, monkeypatch):
    return fake_object_store.create_bucket(tmp_directory / "objects", monkeypatch)
