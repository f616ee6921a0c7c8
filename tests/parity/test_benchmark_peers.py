"""The benchmarks' prediction script and loader do the same work as webseg."""

import numpy as np
import pytest
from PIL import Image

import webseg_jax
from benchmarks.workload import write_workload
from tests import tiny

plain_predict = pytest.importorskip("benchmarks.plain_predict")
torch_loading = pytest.importorskip("benchmarks.torch_loading")


def test_plain_predict_matches_webseg(tmp_directory):
    write_workload(tmp_directory, 1)
    plain_predict.main(str(tmp_directory), str(tmp_directory / "expected"))
    expected = np.array(Image.open(tmp_directory / "expected/00000.png"))
    actual = webseg_jax.load(tmp_directory / "model").predict(tmp_directory / "images/00000.jpg")
    assert (actual == expected).mean() > 0.95
    assert np.bincount(expected.ravel()).max() < 0.9 * expected.size


@pytest.mark.parametrize("is_tuned", [False, True])
def test_random_crop_dataset_keeps_mask_aligned(tmp_directory, is_tuned):
    mask = np.kron(tiny.make_random_image(0, (3, 4)) % 2, np.ones((30, 30), np.uint8))
    image_path = tiny.save_image(tmp_directory / "images/a.png", np.dstack([mask * 255] * 3))
    tiny.save_image(tmp_directory / "masks/a.png", mask)
    image, labels = torch_loading.RandomCropDataset([image_path], 64, (0.7, 1.3), is_tuned)[0]
    is_bright = image[..., 0] > 130 if is_tuned else image[0] > 0.1
    assert labels.shape == (64, 64)
    assert (is_bright == (labels == 1)).float().mean() > 0.95
