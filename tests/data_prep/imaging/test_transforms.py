import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.dataset import Dataset, Record
from data_prep.imaging import transforms
from data_prep.imaging.masks import VOID
from data_prep.imaging.transforms import MEAN_COLOUR, CentreCroppedImage, RandomCrop, View
from data_prep.storage.files import Blob
from tests.tiny import make_random_image, save_image

GRID_SHAPES = st.tuples(st.integers(4, 9), st.integers(4, 9))


def make_block_image_and_mask(grid_shape):
    mask = np.kron(make_random_image(0, grid_shape) % 2, np.ones((30, 30), np.uint8))
    return np.dstack([mask * 255] * 3), mask


@given(GRID_SHAPES, st.booleans(), st.floats(1, 2), st.sampled_from([0, 70]))
def test_view_keeps_image_and_mask_aligned(grid_shape, flip, zoom, jpeg_quality):
    image, mask = make_block_image_and_mask(grid_shape)
    view = View((64, 64), flip, zoom, jpeg_quality)
    assert ((view.transform_image(image)[..., 0] > 127) == view.transform_mask(mask, 64)).mean() > 0.95


@given(GRID_SHAPES, st.booleans(), st.floats(0.4, 2), st.integers(0, 99))
def test_random_crop_keeps_image_mask_and_padding_aligned(grid_shape, flip, zoom, seed):
    image, mask = make_block_image_and_mask(grid_shape)
    crop = RandomCrop.sample_square(np.random.default_rng(seed), mask.shape, 96, zoom, flip)
    cropped_image = crop.transform_image(image)
    cropped_mask = crop.transform_mask(mask, 96)
    is_inside = cropped_mask != VOID
    assert ((cropped_image[..., 0] > 127) == cropped_mask)[is_inside].mean() > 0.95
    assert ((cropped_image == MEAN_COLOUR).all(-1) == ~is_inside).mean() > 0.95


@pytest.mark.parametrize("seed", range(6))
def test_random_crop_mask_matches_opencv_nearest_neighbour(seed):
    mask = make_random_image(seed, (37, 50)) % 20
    crop = RandomCrop.sample_square(np.random.default_rng(seed), mask.shape, 32, 0.53 + seed / 7, False)
    (top, left), (step_y, step_x) = np.multiply([crop.corner, np.divide(crop.extent, 32)], mask.shape)
    matrix = np.array([[step_x, 0, left + (step_x - 1) / 2], [0, step_y, top + (step_y - 1) / 2]])
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(mask, matrix, (32, 32), flags=flags, borderValue=(VOID,))
    assert (crop.transform_mask(mask, 32) == expected).mean() > 0.96  # OpenCV 4 rounds to fixed point.


def test_random_crop_flip_mirrors_the_output():
    image = make_random_image(0, (8, 8, 3))
    crop = RandomCrop(size=4, corner=(0.25, 0.5), extent=(0.5, 0.5), flip=True)
    np.testing.assert_array_equal(crop.transform_image(image), image[2:6, :3:-1])
    np.testing.assert_array_equal(crop.transform_mask(image[..., 0], 4), image[2:6, :3:-1, 0])


def test_sample_resized_box_stays_inside_the_image_with_wilson_statistics():
    rng = np.random.default_rng(0)
    crops = [RandomCrop.sample_resized_box(rng, (375, 500), 32, (0.5, 2), False) for _ in range(3000)]
    corners = np.array([crop.corner for crop in crops])
    extents = np.array([crop.extent for crop in crops])
    assert corners.min() >= 0
    assert (corners + extents).max() <= 1 + 1e-9
    areas = extents.prod(1)
    assert (areas == 1).mean() == pytest.approx(0.15, abs=0.025)
    assert areas[areas < 1].mean() == pytest.approx(0.66, abs=0.02)


def test_centre_cropped_image_crops_pixels_and_ground_truth(tmp_directory):
    mask = np.zeros((40, 80), np.uint8)
    mask[:, :20] = 2
    mask[:, 20:40] = 1
    image_path = save_image(tmp_directory / "image.png", np.dstack([mask] * 3))
    mask_path = save_image(tmp_directory / "mask.png", mask)
    crop = CentreCroppedImage(Record("image", Blob(str(image_path)), mask=Blob(str(mask_path))), 8)
    ground_truth = crop.read_ground_truth(Dataset(("background", "a", "b"), ()))
    assert ground_truth.tolist() == crop.pixels[..., 0].tolist() == [[1] * 4 + [0] * 4] * 8


def test_colour_matrix_equals_saturation_then_contrast_then_brightness():
    image = make_random_image(0)
    brightness, contrast, saturation = np.random.default_rng(1).uniform(0.7, 1.3, 3)
    grey = (image @ [0.299, 0.587, 0.114])[..., None]
    expected = brightness * (128 + contrast * (grey + saturation * (image - grey) - 128))
    matrix = transforms.sample_colour_matrix(np.random.default_rng(1), 0.3)
    np.testing.assert_allclose(transforms.apply_colour_matrix(image, matrix), expected.clip(0, 255), atol=1)
