"""The accelerator's data flow, forced on the CPU, against the CPU's own."""

import jax
import numpy as np
import pytest

import webseg_jax
from data_prep.imaging.transforms import LazyImage
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, build_colour_model
from tests.support.transfers import count_bytes, record_transfers
from webseg_jax.engine import devices


@pytest.mark.parametrize(
    "overrides", [{"crf": True, "size": 56}, {"keep_aspect": True, "flip": True, "size": 56}]
)
def test_batched_masks_equal_unbatched_masks(overrides, single_device, monkeypatch):
    model = build_colour_model().with_inference(**overrides)
    masks = [np.roll(BLOCK_MASK, 9 * index, 1)[: 80 - 3 * index] for index in range(5)]
    masks += [masks[1].T, masks[2][:40, :50], masks[3].T]
    images = [CLASS_COLOURS[mask] for mask in masks]
    expected_masks = list(map(model.predict, images))
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")
    results = model.with_batch_size(3).predict_masks(map(LazyImage, images))
    for (_, actual), expected in zip(results, expected_masks, strict=True):
        assert (actual == expected).mean() > 0.998


def test_batched_confidence_equals_unbatched_confidence(single_device, monkeypatch):
    model = build_colour_model().with_inference(keep_aspect=True, flip=True, size=56)
    masks = [BLOCK_MASK, BLOCK_MASK[:70].T, 3 - BLOCK_MASK, BLOCK_MASK[::-1, :110]]
    images = [LazyImage(CLASS_COLOURS[mask]) for mask in masks]
    expected_results = list(model.predict_masks_with_confidence(images, 0.8))
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")
    results = model.with_batch_size(3).predict_masks_with_confidence(images, 0.8)
    for (_, actual), (_, expected) in zip(results, expected_results, strict=True):
        assert (actual.mask == expected.mask).mean() > 0.998
        np.testing.assert_allclose(actual.confidence_sums, expected.confidence_sums, rtol=0.01)


def test_predictor_transfers_only_pixels_and_masks(accelerator_pipeline, single_device):
    model = build_colour_model().with_inference(crf=True, size=56).with_batch_size(3)
    images = [LazyImage(CLASS_COLOURS[BLOCK_MASK]) for _ in range(6)]
    list(model.predict_masks(images))  # Transfers the weights.
    with record_transfers() as transfers:
        list(model.predict_masks(images))
    bucket_pixel_count = 192 * 256
    assert 1 <= count_bytes(transfers.to_device) / len(images) / (3 * (bucket_pixel_count + 56**2)) < 1.01
    assert 1 <= count_bytes(transfers.to_host) / len(images) / bucket_pixel_count < 1.01


def test_learn_keeps_features_on_devices_with_equal_result(
    synthetic_data_directory, tmp_directory, monkeypatch
):
    mesh = devices.make_mesh(jax.devices()[:2])
    monkeypatch.setattr(devices, "make_mesh", lambda *_: mesh)

    def learn(name):
        config = tiny.make_config(
            backbone__dtype="float32",
            inference__crf=False,
            engine__cache_dir=str(tmp_directory / f"cache-{name}"),
        )
        sources = f"folder:{synthetic_data_directory}/web"
        webseg_jax.learn(workdir=tmp_directory / name, sources=sources, config=config)
        return webseg_jax.load(tmp_directory / name, allow_code=True).variables

    expected = learn("cpu")
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")
    with record_transfers() as transfers:
        actual = learn("accelerator")
    feature_uploads = [
        array for array in transfers.to_device if array.dtype == np.float16 and array.shape[0] > 1
    ]
    assert feature_uploads == []
    tiny.assert_trees_close(actual, expected, atol=1e-3)
    assert len(list(tmp_directory.glob("cache-accelerator/*/*"))) == len(
        list(tmp_directory.glob("cache-cpu/*/*"))
    )


def test_predict_command_runs_without_writable_cache(tmp_directory, monkeypatch):
    build_colour_model().save(tmp_directory / "model")
    image_path = tiny.save_image(tmp_directory / "image.png", CLASS_COLOURS[BLOCK_MASK])
    monkeypatch.setenv("WEBSEG_CACHE", f"{image_path}/cache")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    arguments = [tmp_directory / "model", image_path, "--out", tmp_directory / "masks", "--allow-code"]
    assert tiny.start_cli_process("predict", *arguments).wait() == 0
    assert (tmp_directory / "masks" / "image.png").exists()
