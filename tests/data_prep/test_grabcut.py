import shutil
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep import grabcut
from data_prep.datasets import synthetic
from data_prep.errors import UserError
from data_prep.imaging.masks import VOID, encode_mask
from data_prep.importers import import_dataset
from data_prep.storage.ownership import OWNERSHIP_MARKER_FILE, OutputKind, claim_output_directory
from webseg_jax.cli import main

IMAGE_SHAPE = (60, 80)
IMAGE_COUNT = 4


@pytest.fixture
def input_directory(tmp_directory):
    synthetic.write_segmentation_dataset(tmp_directory / "in", IMAGE_COUNT, IMAGE_SHAPE)
    return tmp_directory / "in"


@given(st.integers(0, 999).map(np.random.default_rng), st.floats(0.1, 1))
def test_ignore_low_vote_pixels_matches_equation_3(rng, threshold):
    mask = rng.integers(3, size=(6, 7), dtype=np.uint8)
    votes = rng.integers(40, size=(6, 7))
    expected = [
        label if label == 0 or vote_count >= threshold * votes.max() else VOID
        for label, vote_count in zip(mask.ravel().tolist(), votes.flat, strict=True)
    ]
    assert grabcut.ignore_low_vote_pixels(mask, votes, threshold).ravel().tolist() == expected


def test_sample_jittered_boxes_respects_jitter_range_and_border():
    region = np.zeros((200, 300), bool)
    region[50:150, :200] = True
    boxes = grabcut.sample_jittered_boxes(region, np.random.default_rng(0))
    assert len(boxes) == 100
    assert boxes.min(0).tolist() == [46, 4, 146, 191]
    assert boxes.max(0).tolist() == [54, 9, 154, 209]


def test_refine_mask_voids_dilated_boundary_like_original_settings():
    image, ground_truth = synthetic.render_scene(np.random.default_rng(3), ["balloon"], (75, 120))
    dilated = cv2.dilate(ground_truth, np.ones((9, 9), np.uint8))
    original_settings = grabcut.GrabCutSettings(runs=20, iterations=5, side=0, settled=0)
    expected = grabcut.refine_mask(image, dilated, [1], original_settings)
    actual = grabcut.refine_mask(image, dilated, [1], grabcut.GrabCutSettings())
    assert (actual == expected).mean() > 0.98 > (dilated == expected).mean()
    assert (actual[dilated != ground_truth] == VOID).mean() > 0.9
    assert (actual[ground_truth > 0] == 1).mean() > 0.9
    assert not actual[dilated == 0].any()


@pytest.mark.parametrize(
    ("height", "width", "reason"),
    [(0, 0, "empty"), (5, 5, "under 4%"), (50, 5, "under 20%"), (30, 30, "no foreground")],
)
def test_refine_mask_rejects_unusable_mask(height, width, reason):
    mask = np.zeros((50, 50), np.uint8)
    mask[:height, :width] = 1
    with pytest.raises(grabcut.ImageRejectedError, match=reason):
        grabcut.refine_mask(np.full((50, 50, 3), 90, np.uint8), mask, [1], grabcut.GrabCutSettings())


@pytest.mark.parametrize(
    ("key", "value"), [("runs", 101), ("iterations", 0), ("side", -1), ("threshold", 70)]
)
def test_grabcut_settings_error_names_the_invalid_key(key, value):
    with pytest.raises(UserError, match=rf"grabcut\.{key} .* got {value}"):
        grabcut.GrabCutSettings(**{key: value})


def test_grabcut_command_recomputes_only_unfinished_images(input_directory, tmp_directory):
    output_directory = tmp_directory / "out"
    arguments = ["grabcut", str(input_directory), "--out", str(output_directory)]
    assert main(arguments) == 0
    refined = import_dataset(output_directory)
    assert len(refined) + len(refined.rejected_records) == IMAGE_COUNT
    assert any((refined.read_mask(record) == VOID).any() for record in refined.records)

    next(output_directory.glob("work-*/shards/000002.jsonl")).unlink()
    with mock.patch.object(grabcut, "refine_mask", wraps=grabcut.refine_mask) as refine_mask:
        assert main(arguments) == 0
    assert refine_mask.call_count == 1
    assert import_dataset(output_directory).fingerprint == refined.fingerprint


def test_grabcut_recomputes_after_input_mask_changes(input_directory, tmp_directory):
    settings = grabcut.GrabCutSettings(runs=1, iterations=1)
    name = grabcut.grabcut(input_directory, tmp_directory / "out", settings).records[0].name
    mask_path = input_directory / "masks" / name.replace("jpg", "png")
    mask_path.write_bytes(encode_mask(np.zeros(IMAGE_SHAPE, np.uint8)))
    refined = grabcut.grabcut(input_directory, tmp_directory / "out", settings)
    reasons = {record.name: record.rejection_reason for record in refined.rejected_records}
    assert reasons[name] == "its mask is empty"


def test_grabcut_refuses_directory_with_user_files(input_directory, tmp_directory):
    shutil.copytree(input_directory, tmp_directory / "out")
    with pytest.raises(UserError, match="did not create"):
        grabcut.grabcut(input_directory, tmp_directory / "out")


@pytest.mark.parametrize("has_legacy_marker", [False, True])
def test_grabcut_refuses_crawl_directory(input_directory, tmp_directory, has_legacy_marker):
    crawl_directory = tmp_directory / "web"
    claim_output_directory(crawl_directory, OutputKind.CRAWL)
    if has_legacy_marker:
        (crawl_directory / OWNERSHIP_MARKER_FILE).write_text("webseg made this folder")
        (crawl_directory / ".journal.sqlite").touch()
    (crawl_directory / "manifest.jsonl").write_text('{"image": "cat/1.jpg"}\n')
    with pytest.raises(UserError, match="crawl"):
        grabcut.grabcut(input_directory, crawl_directory)
    assert (crawl_directory / "manifest.jsonl").read_text() == '{"image": "cat/1.jpg"}\n'
