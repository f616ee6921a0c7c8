import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.storage.files import Blob
from webseg_jax.pipeline.report import strip_directories, write_report
from webseg_jax.pipeline.runner import StageRecord

RESULTS = {"recipe": "fast", "classes": ["background", "cat"], "finished": True, "stages": []}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/user/a.jpg", "a.jpg"),
        ("cannot read /home/my user/data [v2]/a.jpg: denied", "cannot read a.jpg: denied"),
        ("no image in 'gs://bucket/cat/a.jpg'", "no image in 'a.jpg'"),
        ("cat/a.jpg", "cat/a.jpg"),
        ("its caption is: black / white", "its caption is: black / white"),
    ],
)
def test_strip_directories_removes_only_absolute_directories(text, expected):
    assert strip_directories(text) == expected


def test_write_report_omits_absolute_paths(tmp_directory):
    path = str(tmp_directory / "private" / "broken.jpg")
    rejected = Record(path, Blob(path), ("cat",), height=4, width=4, rejection_reason=f"cannot read {path}")
    stage = StageRecord("data", tmp_directory, Dataset(("background", "cat"), (), (rejected,)))
    write_report(tmp_directory, [stage], RESULTS | {"twins": {path: path}})
    html = (tmp_directory / "report.html").read_text()
    assert "cannot read broken.jpg" in html
    assert "private" not in html and tmp_directory.name not in html


@pytest.mark.parametrize(
    ("content", "curve_count"), [("", 0), ('{"step"', 0), ('{"step": 1, "loss": 2.0}\n', 1)]
)
def test_write_report_draws_curve_only_for_readable_metrics(content, curve_count, tmp_directory):
    (tmp_directory / "metrics.jsonl").write_text(content)
    write_report(tmp_directory, [StageRecord("head", tmp_directory)], RESULTS)
    assert (tmp_directory / "report.html").read_text().count("<polyline") == curve_count
