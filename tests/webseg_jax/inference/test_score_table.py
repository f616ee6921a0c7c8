import functools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from webseg_jax.inference import score_table

arrange_scores = jax.jit(functools.partial(score_table.arrange_scores, flips=(False, True), sizes=(7, 7)))


@given(st.integers(0, 999).map(np.random.default_rng))
def test_arrange_scores_restricts_argmax_to_tags_as_in_equation_2(rng):
    probabilities = np.float32(rng.dirichlet(np.full(6, 0.3), (2, 5, 7)))
    tags = np.c_[[True, True], rng.random((2, 5)) < 0.4]
    rows = {"is_portrait": np.array([False, True]), "allowed_classes": tags}
    (scores, unflipped_scores), statistics = arrange_scores([probabilities, probabilities[:, :, ::-1]], rows)
    np.testing.assert_array_equal(scores, unflipped_scores)
    masks = np.argmax(scores[0, :, :5], 0), np.argmax(scores[1, :, :, :5], 0).T
    for actual, image_probabilities, image_tags in zip(masks, probabilities, tags, strict=True):
        class_indices = np.flatnonzero(image_tags)
        np.testing.assert_array_equal(
            actual, class_indices[image_probabilities[..., class_indices].argmax(-1)]
        )
    np.testing.assert_allclose(statistics["peaks"], probabilities.max((1, 2)) * tags, atol=1e-6)
