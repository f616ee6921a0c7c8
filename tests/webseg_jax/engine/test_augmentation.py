import jax
import numpy as np
import pytest
from PIL import Image

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.image_readers import Augmentation, AugmentedImageReader, SourceWindowReader
from data_prep.datasets.mask_cache import MaskCache
from data_prep.datasets.sampling import BatchBuilder, InterleavedSampler
from data_prep.imaging.transforms import LetterboxView, View
from data_prep.storage.files import Blob
from tests.tiny import encode_image, make_random_image
from webseg_jax.engine.augmentation import render_windows

SIZE = 32
VIEWS = [View((SIZE, SIZE))]
# An enlarged image, reduced-size JPEG decoding, and two images that exceed the window.
IMAGE_FORMATS = [
    ((20, 27), "PNG"),
    ((45, 60), "JPEG"),
    ((200, 150), "JPEG"),
    ((300, 280), "PNG"),
    ((40, 300), "PNG"),
]


@pytest.fixture(scope="module")
def dataset():
    records = []
    for seed, ((height, width), file_format) in enumerate(IMAGE_FORMATS):
        image = Image.fromarray(make_random_image(seed, (height // 4, width // 4, 3))).resize((width, height))
        blob = Blob("image", data=encode_image(image, file_format))
        records.append(Record("image", blob, height=height, width=width))
    return Dataset(("background",), tuple(records))


def build_batch(dataset, reader):
    sampler = InterleavedSampler((len(dataset),), seed=0)
    return BatchBuilder(dataset, sampler, reader, MaskCache(0), SIZE, 20, tuple(range(20))).build_batch(
        range(1)
    )


@pytest.mark.parametrize(
    ("augmentation", "tolerance"),
    [
        (Augmentation(VIEWS, zoom=(0.4, 1.6), flip=True), 1),
        (Augmentation(VIEWS, zoom=(0.4, 1.6), flip=True, jitter=0.3), 2),
        (Augmentation(VIEWS, area=(0.3, 2), flip=True), 1),
        (Augmentation(VIEWS, flip=True), 1),
        (Augmentation([View((SIZE, SIZE), zoom=1.2), View((SIZE, SIZE), jpeg_quality=50)], flip=True), 1),
        (Augmentation([LetterboxView((SIZE, SIZE))], flip=True), 0),
    ],
)
def test_render_windows_matches_host_augmentation(dataset, augmentation, tolerance):
    expected = build_batch(dataset, AugmentedImageReader(dataset.records, augmentation))["image"]
    window = build_batch(dataset, SourceWindowReader(dataset.records, augmentation))["window"]
    actual = np.asarray(jax.jit(render_windows)(window))
    assert actual.dtype == window["pixels"].dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


def test_source_window_reader_does_not_resample_an_image_that_fits(dataset):
    reader = SourceWindowReader(dataset.records[:1], Augmentation(VIEWS, flip=True, jitter=0.3))
    (example,), _ = reader.read_inputs([0], seeds=[(0, 0)])
    assert example["window"]["pixels"].shape == (20, 27, 3)
    assert reader.create_template()["window"]["pixels"].shape == (SIZE, SIZE, 3)
