import pytest

from tests.support.fake_web import FakeWeb


@pytest.fixture
def fake_web(monkeypatch):
    with FakeWeb(monkeypatch) as web:
        yield web
