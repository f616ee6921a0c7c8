import dataclasses
import io
import pickle

import numpy as np
import pytest
import scipy.special
from PIL import ExifTags, Image

import webseg_jax
from data_prep.datasets.dataset import Record
from data_prep.errors import UserError
from data_prep.imaging.transforms import LazyImage
from data_prep.storage import files
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, build_colour_model
from webseg_jax.inference import predictor
from webseg_jax.inference.predictor import MaskOptions


@pytest.fixture
def model():
    return build_colour_model()


@pytest.mark.parametrize("overrides", [{}, {"flip": True, "scales": (0.75, 1.0, 1.5)}, {"keep_aspect": True}])
def test_predict_returns_argmax_of_known_logits(model, overrides):
    mask = model.with_inference(**overrides).predict(CLASS_COLOURS[BLOCK_MASK])
    assert (mask == BLOCK_MASK).mean() > 0.96


def test_predict_with_crf_reduces_boundary_errors(model):
    # Portrait orientation, and larger than the CRF's maximum size.
    expected = np.kron(BLOCK_MASK, np.ones((9, 7), np.uint8))[70:].T.copy()
    model = model.with_inference(size=56, crf_bilateral=(30.0, 80.0, 13.0))
    unrefined = model.with_inference(crf=False).predict(CLASS_COLOURS[expected])
    refined = model.with_inference(crf=True).predict(CLASS_COLOURS[expected])
    assert (refined != expected).mean() < 0.5 * (unrefined != expected).mean()


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (700, 2)])
def test_predict_preserves_extreme_image_shapes(model, shape):
    expected = np.full(shape, 2, np.uint8)
    actual = model.with_inference(keep_aspect=True, crf=True).predict(CLASS_COLOURS[expected])
    np.testing.assert_array_equal(actual, expected)


def test_predict_rejects_float_array(model):
    with pytest.raises(UserError, match="pass RGB as uint8"):
        model.predict(CLASS_COLOURS[BLOCK_MASK] / 255)


def test_predict_with_tiles_resolves_small_objects(model):
    expected = np.kron(tiny.make_random_image(0, (20, 30)) % 4, np.ones((24, 24), np.uint8))
    untiled = model.with_inference(tile=0).predict(CLASS_COLOURS[expected])
    tiled = model.with_inference(tile=128).predict(CLASS_COLOURS[expected])
    assert (untiled == expected).mean() < 0.8
    assert (tiled == expected).mean() > 0.88


@pytest.mark.parametrize("tile", [0, 64])
def test_predict_masks_applies_mask_options(model, tile):
    options = MaskOptions(max_size=60, get_allowed_classes=lambda _: np.array([True, True, False, True]))
    images = [LazyImage(CLASS_COLOURS[BLOCK_MASK])]
    ((_, mask),) = model.with_inference(tile=tile).predict_masks(images, options=options)
    assert (mask == np.where(BLOCK_MASK == 2, 0, BLOCK_MASK)[::2, ::2]).mean() > 0.95


def test_load_requires_allow_code_for_plugin_backbone(model, tmp_directory):
    model.save(tmp_directory)
    with pytest.raises(UserError, match="--allow-code"):
        webseg_jax.load(tmp_directory)


def test_load_rejects_truncated_weights(model, tmp_directory):
    model.save(tmp_directory)
    (tmp_directory / "model.safetensors").write_bytes(model.weights_data[:-1])
    with pytest.raises(UserError, match="damaged"):
        webseg_jax.load(tmp_directory, allow_code=True)


def test_load_rejects_newer_format_version(tmp_directory):
    files.write_json(tmp_directory / "model.json", {"format": 99})
    with pytest.raises(UserError, match="format version 99"):
        webseg_jax.load(tmp_directory)


def test_predict_applies_exif_orientation_to_path_and_pil_image(model, tmp_directory, monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tiny.save_image(tmp_directory / "image.png", CLASS_COLOURS[BLOCK_MASK], exif=exif)
    monkeypatch.setenv("HOME", str(tmp_directory))
    expected = model.predict("~/image.png")
    assert (expected == np.rot90(BLOCK_MASK, -1)).mean() > 0.96
    with Image.open(path) as image:
        np.testing.assert_array_equal(model.predict(image), expected)
        assert image.size == BLOCK_MASK.shape[::-1]


def test_predict_masks_reports_unreadable_images(model):
    data = tiny.encode_image(CLASS_COLOURS[BLOCK_MASK])
    contents = {"no header": b"text", "valid": data, "truncated": data[:-40]}
    images = [LazyImage(Record(name, files.Blob(name, data=content))) for name, content in contents.items()]
    failed_images = []
    results = list(model.predict_masks(images, on_error=lambda image, _: failed_images.append(image)))
    assert [image for image, _ in results] == [images[1]]
    assert failed_images == [images[0], images[2]]
    with pytest.raises(UserError, match="no header"):
        list(model.predict_masks(images))


def test_pickle_preserves_model_after_use(model, tmp_directory):
    model.save(tmp_directory / "model")
    loaded_model = webseg_jax.load(tmp_directory / "model", allow_code=True)
    assert loaded_model.variables
    data = pickle.dumps(loaded_model)
    (tmp_directory / "model").rmtree()
    image = CLASS_COLOURS[BLOCK_MASK]
    np.testing.assert_array_equal(pickle.loads(data).predict(image), model.predict(image))


@pytest.mark.parametrize("frozen", [False, True])
def test_backbone_fingerprint_depends_on_model_only_if_fine_tuned(model, frozen):
    first = dataclasses.replace(model, backbone=dataclasses.replace(model.backbone, frozen=frozen))
    second = dataclasses.replace(first, digest="trained differently")
    assert (first.backbone_weights.fingerprint == second.backbone_weights.fingerprint) == frozen


def test_predict_accepts_list_of_every_image_representation(model, tmp_directory):
    image = CLASS_COLOURS[BLOCK_MASK]
    data = tiny.encode_image(image)
    opaque_image = np.dstack([image, np.full_like(BLOCK_MASK, 255)])
    path = tiny.save_image(tmp_directory / "image.png", image)
    arguments = [
        data,
        bytearray(data),
        io.BytesIO(data),
        opaque_image,
        Image.fromarray(image),
        path,
        str(path),
    ]
    masks = model.predict(iter([*arguments, image[:40]]))
    assert masks.pop().shape == (40, 120)
    np.testing.assert_array_equal(masks, [model.predict(image)] * len(arguments))
    np.testing.assert_array_equal(model.predict(data), masks[0])
    assert model.predict([]) == []


def test_predict_stacks_masks_of_batch_array(model):
    images = CLASS_COLOURS[np.stack([BLOCK_MASK, BLOCK_MASK[::-1], 3 - BLOCK_MASK])]
    masks = model.predict(images)
    assert masks.dtype == np.uint8
    np.testing.assert_array_equal(masks, [model.predict(image) for image in images])


def test_predict_reads_grey_as_equal_channels_and_transparency_as_white(model):
    grey = tiny.make_random_image(0, (80, 120))
    expected = model.predict_probabilities(np.dstack([grey] * 3))
    np.testing.assert_array_equal(model.predict_probabilities([grey, grey[..., None]]), [expected] * 2)
    transparent = np.zeros((80, 120, 4), np.uint8)
    white = np.full((80, 120, 3), 255, np.uint8)
    np.testing.assert_array_equal(*model.predict_probabilities([transparent, white]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (None, "image has the type NoneType"),
        (b"text", "image is not an image"),
        (np.zeros((3, 80, 120), np.uint8), r"image is uint8 \[3, 80, 120\]"),
        (np.zeros((0, 5, 3), np.uint8), r"image is uint8 \[0, 5, 3\]"),
        ([CLASS_COLOURS[BLOCK_MASK], b"text"], r"image\[1\] is not an image"),
    ],
)
def test_predict_names_invalid_image_argument(model, argument, message):
    with pytest.raises(UserError, match=message):
        model.predict(argument)


@pytest.mark.parametrize("threshold", [-0.1, 50, float("nan"), "0.5"])
def test_predict_rejects_threshold_that_is_no_probability(model, threshold):
    with pytest.raises(UserError, match="threshold must be a probability"):
        model.predict(CLASS_COLOURS[BLOCK_MASK], threshold=threshold)


def test_predict_probabilities_equals_softmax_of_known_logits(model):
    colour = [120, 136, 100]
    probabilities = model.predict_probabilities(np.full((50, 70, 3), colour, np.uint8))
    assert (probabilities.dtype, probabilities.shape) == (np.float32, (50, 70, 4))
    expected = scipy.special.softmax(np.array([128, *colour]) / 8)
    np.testing.assert_allclose(probabilities, np.broadcast_to(expected, (50, 70, 4)), atol=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"flip": True, "scales": (0.75, 1.0, 1.5)}, {"tile": 64}, {"crf": True, "size": 56}]
)
def test_threshold_and_confidence_agree_with_probabilities(model, overrides):
    model = model.with_inference(**overrides)
    # In portrait orientation, and longer than one tile of the mask decoder.
    image = np.kron(112 + tiny.make_random_image(0, (7, 2, 3)) // 8, np.ones((100, 30, 1), np.uint8))
    probabilities = model.predict_probabilities(image)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-4)
    unfiltered_mask = model.predict(image)
    if not model.inference.crf:
        assert (unfiltered_mask == probabilities.argmax(-1)).mean() > 0.999
    confidence = np.take_along_axis(probabilities, unfiltered_mask[..., None], -1)[..., 0]
    expected = np.where(confidence < 0.55, 0, unfiltered_mask)
    assert 0 < np.count_nonzero(expected) < 0.9 * np.count_nonzero(unfiltered_mask)

    ((_, result),) = model.predict_masks_with_confidence([LazyImage(image)], 0.55)
    assert (result.mask == expected).mean() > 0.999
    np.testing.assert_array_equal(model.predict(image, threshold=0.55), result.mask)
    expected_sums = [probabilities[result.mask == index, index].sum() for index in range(4)]
    np.testing.assert_allclose(result.confidence_sums, expected_sums, rtol=1e-3)


def test_predict_overlay_tints_only_foreground(model):
    image = CLASS_COLOURS[BLOCK_MASK]
    overlay = model.predict_overlay(image)
    assert (overlay.mode, overlay.size) == ("RGB", (120, 80))
    assert overlay.getpixel((100, 20)) == (0, 0, 0)
    assert overlay.getpixel((20, 60)) != (0, 255, 0)
    assert model.predict_overlay(np.stack([image] * 2)) == [overlay] * 2


def test_predict_starts_each_background_compilation_once(model, monkeypatch):
    compilations = []
    monkeypatch.setattr(predictor, "precompile", compilations.append)
    model = pickle.loads(pickle.dumps(model)).with_inference(crf=True, size=56)  # With an empty cache.
    for _ in range(2):
        model.predict([CLASS_COLOURS[BLOCK_MASK]] * 3)
    assert len(compilations) == 2  # The network and the CRF.
