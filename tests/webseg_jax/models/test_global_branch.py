import jax
import numpy as np

from tests import tiny
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.settings import BackboneSettings, HeadSettings


def test_global_branch_adds_tag_logits_to_every_position():
    weights = pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone", dtype="float32"))
    network = SegmentationNetwork(weights.settings, HeadSettings("linear", global_width=8), 3)
    dense_network = SegmentationNetwork(weights.settings, HeadSettings("linear", global_width=0), 3)
    head_variables = jax.tree.map(lambda leaf: 30 * np.asarray(leaf), initialize_head(network, 48, 0))
    variables = merge_variables(weights.variables, head_variables)
    inputs = {"image": tiny.make_random_image(0, (1, 48, 48, 3))}
    outputs = jax.device_get(jax.jit(network.apply)(variables, inputs))
    dense_outputs = jax.device_get(jax.jit(dense_network.apply)(variables, inputs))
    assert np.abs(outputs["tags"]).min() > 1e-3
    np.testing.assert_allclose(outputs["logits"], dense_outputs["logits"] + outputs["tags"], atol=1e-4)
