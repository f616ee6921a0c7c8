import hypothesis
import pytest
from hypothesis import strategies as st

from data_prep.datasets.dataset import Record
from data_prep.storage import files
from tests import tiny
from webseg_jax import UserError
from webseg_jax.pipeline.review_decisions import Decision, apply_tags, load_decisions, save_decisions

CLASSES = ("background", "cat", "dog")


def test_load_decisions_reads_stored_sample():
    dropped, accepted = load_decisions(files.resolve_path(tiny.ROOT / "tests/stored/review-1")).values()
    assert dropped == Decision("a.jpg", "dropped")
    mask_path = "masks/a8b026cc6b95fcce708abc4290750294.png"
    assert accepted == Decision("crème.jpg", "restored", ("dog",), mask_path, CLASSES)


@hypothesis.given(names=st.lists(st.text() | st.just("\udcff.jpg"), max_size=3))
def test_load_decisions_inverts_save_decisions(names, tmp_path_factory):
    workdir = files.resolve_path(tmp_path_factory.mktemp("run"))
    decisions = {
        str(index): Decision(name, tags=tuple(names[:index]), classes=("background", *names))
        for index, name in enumerate(names)
    }
    save_decisions(workdir, decisions)
    assert load_decisions(workdir) == decisions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "format version 2"),
        ('{"format": 1, "images": {', "not valid JSON"),
        ('{"format": 1, "images": {"a": {"status": "drop"}}}', "status is 'drop'"),
        ('{"format": 1, "images": {"a": {"tag": []}}}', "'tag'"),
        ('{"format": 1, "images": {"a": {"tags": ["cat"]}}}', "members of classes"),
    ],
)
def test_load_decisions_names_cause_of_invalid_file(text, message, tmp_directory):
    files.write_bytes(tmp_directory / "review/decisions.json", text.encode())
    with pytest.raises(UserError, match=message):
        load_decisions(tmp_directory)


@pytest.mark.parametrize(
    ("classes", "query", "tags", "expected_tags", "expected_incomplete"),
    [
        (("cat", "dog"), "cat", ("dog",), ("dog",), False),
        (("cat", "dog"), "cat", (), (), False),
        (("Dogs",), "Dogs", ("cat", "dog"), ("Dogs",), False),
        (("cat", "dog", "bird"), "bird", ("cat",), ("cat", "bird"), True),
        (("cat", "dog", "bird"), "cat", (), None, True),
    ],
)
def test_apply_tags_decides_only_reviewed_classes(classes, query, tags, expected_tags, expected_incomplete):
    record = Record("a.jpg", files.Blob("a.jpg"), (query,), is_web_image=True)
    record = apply_tags(record, Decision(tags=tags, classes=CLASSES), ("background", *classes))
    assert (record.tags, record.has_incomplete_tags) == (expected_tags, expected_incomplete)
