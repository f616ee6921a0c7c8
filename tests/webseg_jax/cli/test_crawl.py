import pytest

from data_prep.crawl.settings import CrawlSettings
from data_prep.language.settings import CaptionSettings
from tests.support.fake_downloads import make_search_results
from tests.support.fake_web import FakeWeb
from webseg_jax.cli import main


@pytest.mark.parametrize(
    ("command", "settings_class", "field_name"),
    [
        ("crawl", CrawlSettings, "per_class"),
        ("crawl", CrawlSettings, "rate"),
        ("caption", CaptionSettings, "batch_size"),
    ],
)
def test_help_reads_default_from_settings(monkeypatch, capsys, command, settings_class, field_name):
    monkeypatch.setattr(settings_class, field_name, 4321)
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert "4321" in capsys.readouterr().out


def test_crawl_command_prints_counts_and_rejections(monkeypatch, capsys, tmp_directory):
    flags = ["--per-class", "2", "--licence", "commercial", "--no-expand", "--no-explicit-filter"]
    with FakeWeb(monkeypatch) as fake_web:
        fake_web.start_server(
            make_search_results("cat", 1, licence="by-nc") + make_search_results("cat", 3, 1)
        )
        assert main(["crawl", "cat", "--out", str(tmp_directory), *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["cat: 2 images; queries: cat", "  rejected: licence not allowed (1)"]
