import itertools

import pytest

from data_prep.errors import UserError
from data_prep.storage import files
from data_prep.storage.ownership import (
    OWNERSHIP_MARKER_FILE,
    OutputKind,
    check_output_directory,
    claim_output_directory,
    get_output_kind,
)
from tests.support import fake_object_store

UNVERSIONED_MARKER = b"webseg made this folder and may rewrite its own files here.\n"


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_directory, bucket):
    return bucket if request.param == "remote" else tmp_directory


def test_claim_output_directory_refuses_every_other_kind(root):
    for kind, other_kind in itertools.permutations(OutputKind, 2):
        claim_output_directory(root / kind, kind)
        with pytest.raises(UserError, match="set --workdir to a new or empty directory"):
            claim_output_directory(root / kind, other_kind, "--workdir")
        assert get_output_kind(root / kind) == kind


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ([".journal.sqlite", "manifest.jsonl", "points/a.jpg"], OutputKind.CRAWL),
        (["points/0/config.json", "stages/a/done.json"], OutputKind.SWEEP),
        (["config.json", "model/model.json"], OutputKind.RUN),
        (["model.json", "model.safetensors"], OutputKind.MODEL),
        (["webseg_pack-train.array_record-00000-of-00001"], OutputKind.PACK),
        (["captions-0123/a.json"], OutputKind.CAPTIONS),
        (["work-0123/shards/000000.tar", "manifest.jsonl"], OutputKind.GRABCUT),
        (["SegmentationClass/a.png"], OutputKind.PREDICTIONS),
    ],
)
def test_claim_output_directory_infers_kind_for_unversioned_marker(root, names, kind):
    directory = root / "output"
    files.write_bytes(directory / OWNERSHIP_MARKER_FILE, UNVERSIONED_MARKER)
    for name in names:
        files.write_bytes(directory / name, b"content")
    for other_kind in set(OutputKind) - {kind}:
        with pytest.raises(UserError):
            claim_output_directory(directory, other_kind)
    claim_output_directory(directory, kind)
    assert files.read_json(directory / OWNERSHIP_MARKER_FILE) == {"format": 1, "kind": kind}


def test_claim_output_directory_refuses_user_files(root):
    files.write_bytes(root / "images" / "a.jpg", b"content")
    check_output_directory(root / "images", OutputKind.PREDICTIONS)
    with pytest.raises(UserError, match="webseg did not create"):
        claim_output_directory(root / "images", OutputKind.CRAWL)
    with pytest.raises(UserError, match="is a file"):
        claim_output_directory(root / "images" / "a.jpg", OutputKind.CRAWL)
    assert get_output_kind(root / "images") is None


def test_claim_output_directory_accepts_console_placeholder(bucket):
    fake_object_store.create_directory_placeholder(bucket / "run")
    assert [path.name for path in (bucket / "run").iterdir()] == ["run"]
    claim_output_directory(bucket / "run", OutputKind.RUN)
    assert get_output_kind(bucket / "run") == OutputKind.RUN


def test_check_output_directory_refuses_subdirectory_of_another_output(root):
    claim_output_directory(root / "run", OutputKind.RUN)
    claim_output_directory(root / "run" / "crawl", OutputKind.CRAWL)
    claim_output_directory(root / "run" / "stages" / "head" / "model", OutputKind.MODEL)
    check_output_directory(root / "run" / "masks", OutputKind.PREDICTIONS)
    for name in ("crawl/cat", "stages/head"):
        with pytest.raises(UserError, match="is inside"):
            check_output_directory(root / "run" / name, OutputKind.PREDICTIONS)


def test_claim_output_directory_ignores_directory_with_name_of_marker(tmp_directory):
    (tmp_directory / OWNERSHIP_MARKER_FILE).mkdir()
    claim_output_directory(tmp_directory / "run", OutputKind.RUN)
    assert get_output_kind(tmp_directory) is None
