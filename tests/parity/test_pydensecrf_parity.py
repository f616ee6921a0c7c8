import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import softmax

import webseg_jax
from data_prep.imaging import images, masks
from data_prep.storage.files import Blob
from tests.support.crf_inputs import SEC_LOSS_SETTINGS, SEC_SETTINGS, make_coarse_logits, make_crf_input
from webseg_jax.ops import crf
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.settings import CrfSettings

pytest.importorskip("pydensecrf")
from benchmarks.crf_peer import predict_pydensecrf_mask


def test_run_exact_mean_field_agrees_with_pydensecrf_on_real_images(real_data_directory):
    run = jax.jit(crf.run_exact_mean_field, static_argnums=2)
    rng = np.random.default_rng(0)
    agreements = []
    unrefined_agreements = []
    for mask_path in sorted(real_data_directory.glob("voc/SegmentationClass/*.png"))[:20]:
        image_path = real_data_directory / f"voc/JPEGImages/{mask_path.stem}.jpg"
        image = images.resize_image(images.read_image(Blob(str(image_path))), (41, 41))
        logits = make_coarse_logits(
            masks.resize_mask(masks.read_mask(Blob(str(mask_path))), (41, 41)), 21, rng
        )
        expected = predict_pydensecrf_mask(image, softmax(logits, -1), SEC_LOSS_SETTINGS)
        actual = run(image[None], logits[None], SEC_LOSS_SETTINGS)[0].argmax(-1)
        agreements.append((actual == expected).mean())
        unrefined_agreements.append((logits.argmax(-1) == expected).mean())
    assert np.mean(agreements) > 0.985 > np.mean(unrefined_agreements)


@pytest.mark.parametrize("settings", [SEC_SETTINGS, CrfSettings()])
@pytest.mark.parametrize("shape", [(150, 230), (250, 170)])
def test_dense_crf_agrees_with_pydensecrf(settings, shape):
    image, logits = make_crf_input(0, shape)
    probs = softmax(logits, -1)
    actual = webseg_jax.dense_crf(image, np.float64(probs), **dataclasses.asdict(settings))
    expected = predict_pydensecrf_mask(image, probs, settings)
    assert (actual.argmax(-1) == expected).mean() > 0.99 > (probs.argmax(-1) == expected).mean()
    np.testing.assert_allclose(actual.sum(-1), 1, rtol=1e-5)


def test_tpu_form_agrees_with_pydensecrf_across_tiles():
    image, logits = make_crf_input(0, (150, 230))
    probs = softmax(logits, -1)
    with override_target_platform("tpu"):
        actual = webseg_jax.dense_crf(image, probs)
    expected = predict_pydensecrf_mask(image, probs, CrfSettings())
    assert (actual.argmax(-1) == expected).mean() > 0.99 > (probs.argmax(-1) == expected).mean()
