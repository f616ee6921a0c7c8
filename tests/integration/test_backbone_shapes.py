import pytest

from webseg_jax.models import backbones
from webseg_jax.models.network import infer_feature_shapes
from webseg_jax.settings import BackboneSettings


@pytest.mark.parametrize("name", backbones.BACKBONES)
def test_backbone_returns_standard_features(name):
    settings = BackboneSettings(name)
    stride = backbones.build_backbone(settings).multiple
    features, _ = infer_feature_shapes(settings, (3 * stride, 5 * stride))
    width = features["map"].shape[-1]
    expected = {"map": (1, 3, 5, width), "pooled": (1, width), "saliency": (1, 3, 5), "guide": (1, 3, 5, 3)}
    assert {key: features[key].shape for key in expected} == expected
