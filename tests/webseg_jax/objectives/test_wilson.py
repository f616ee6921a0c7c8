import functools
import operator

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from tests.support.fake_network import FakeNetwork
from tests.support.pamr_reference import compute_pamr_reference
from webseg_jax.objectives.wilson import TEACHER_KEY, WilsonSettings, wilson_objective

ALPHA = 0.7
TAGS = np.bool_([[1, 0, 0, 1, 1], [1, 0, 0, 1, 0], [1, 0, 1, 1, 1]])


def binary_cross_entropy(logits, targets):
    return -targets * np.log(expit(logits)) - (1 - targets) * np.log(expit(-logits))


def compute_reference_losses(outputs, teacher_outputs, tags):
    """Returns the five losses of one image, with loops over classes and positions."""
    z = outputs["localizer_logits"]
    m = softmax(z, -1)
    eval_scores = softmax(outputs["localizer_inference_logits"], -1)
    omega = expit(teacher_outputs["logits"])
    old_class_count = omega.shape[-1]
    num_classes = len(tags)

    class_scores = []
    for c in range(old_class_count, num_classes):
        area = m[..., c].mean()
        pooled = (m[..., c] * z[..., c]).sum() / (1 + m[..., c].sum())
        class_scores.append(pooled + (1 - area) ** 3 * np.log(0.01 + area))

    refined = compute_pamr_reference(outputs["guide"], eval_scores) * tags
    thresholds = [max(0.2, (0.6 if c else 0.7) * refined[..., c].max()) for c in range(num_classes)]
    seg_losses = []
    seed_losses_by_class = {}
    for position in np.ndindex(z.shape[:2]):
        gated = eval_scores[position] * tags
        q = ALPHA * np.eye(num_classes)[gated.argmax()] + (1 - ALPHA) * gated
        targets = np.array([min(omega[position][0], q[0]), *omega[position][1:], *q[old_class_count:]])
        seg_losses.append(binary_cross_entropy(outputs["logits"][position], targets).sum())
        class_indices = np.flatnonzero(refined[position] > thresholds)
        if len(class_indices) == 1:
            seed_losses_by_class.setdefault(class_indices[0], []).append(
                -np.log(m[position][class_indices[0]])
            )

    seed_count = sum(map(len, seed_losses_by_class.values()))
    sss = sum(
        sum(losses) * (seed_count - len(losses)) / (1 + seed_count)
        for losses in seed_losses_by_class.values()
    )
    return {
        "cls": binary_cross_entropy(np.array(class_scores), 1.0 * tags[old_class_count:]).mean(),
        "kdl": binary_cross_entropy(z[..., :old_class_count], omega).mean(),
        "kde": ((outputs["map"] - teacher_outputs["map"]) ** 2).mean(),
        "seg": np.mean(seg_losses),
        "sss": sss / len(seg_losses) * (len(seed_losses_by_class) == tags.sum()),
    }


def make_outputs(seed):
    """Returns the student's and the teacher's outputs for three images of vertical stripes."""
    rng = np.random.default_rng(seed)
    shape = (3, 6, 7)
    column_classes = np.array([[0, 0, 0, 3, 3, 4, 4], [0, 0, 0, 0, 3, 3, 3], [0, 0, 0, 0, 1, 1, 1]])
    stripes = 4 * np.eye(5)[column_classes][:, None]
    outputs = {
        name: rng.normal(size=(*shape, 5)) + stripes
        for name in ("localizer_logits", "localizer_inference_logits", "logits", "map")
    }
    outputs["guide"] = rng.uniform(0, 40, (*shape, 3)) + 50 * stripes[..., [1, 3, 4]]
    teacher_outputs = {
        "logits": rng.normal(size=(*shape, 3)) - [0, 0, 9],
        "map": rng.normal(size=(*shape, 5)),
    }
    return outputs, teacher_outputs


@functools.partial(jax.jit, static_argnames="prelude")
def compute_losses(outputs, teacher_outputs, prelude=False):
    variables = {"params": outputs, "stats": {TEACHER_KEY: {"params": teacher_outputs}}}
    batch = {"tags": TAGS, "second": np.array([False, False, True]), "weight": np.ones(3)}
    result = wilson_objective(
        FakeNetwork(),
        variables,
        batch,
        None,
        old_class_count=3,
        settings=WilsonSettings(alpha=ALPHA),
        prelude=prelude,
    )
    return {name: total for name, (total, _) in result.losses.items()}


@pytest.mark.parametrize("seed", range(3))
def test_wilson_objective_matches_numpy(seed):
    outputs = make_outputs(seed)
    losses = jax.device_get(compute_losses(*outputs))
    # The last image is replayed, so its tags are the classes that the teacher predicts.
    for index, tags in enumerate([*TAGS[:2], np.bool_([1, 1, 0, 0, 0])]):
        expected = compute_reference_losses(*jax.tree.map(operator.itemgetter(index), outputs), tags)
        actual = {name: values[index] for name, values in losses.items()}
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert losses["sss"].max() > 0


def test_wilson_objective_omits_seg_and_sss_in_prelude():
    assert set(compute_losses.eval_shape(*make_outputs(0), prelude=True)) == {"cls", "kdl", "kde"}
