"""A backbone's weights: pretrained, from the Hugging Face hub or a directory, or random."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from etils import epath

from data_prep.errors import UserError
from data_prep.storage import files
from webseg_jax.fingerprint import hash_plugin_source
from webseg_jax.models import backbones, state_dict
from webseg_jax.models.network import (
    VARIABLE_COLLECTIONS,
    SegmentationNetwork,
    Variables,
    infer_feature_shapes,
)
from webseg_jax.settings import BackboneSettings

_WEIGHTS_FILE = "model.safetensors"
_TRACE_IMAGE_SHAPE = (56, 56)  # The shapes of the variables do not depend on it.


@dataclasses.dataclass(frozen=True)
class BackboneWeights:
    """A backbone's settings and weights. `read` is called on the first use of `variables`."""

    settings: BackboneSettings
    digest: str
    read: Callable[[], Variables]

    @functools.cached_property
    def variables(self) -> Variables:
        return self.read()

    @functools.cached_property
    def fingerprint(self) -> str:
        settings = dataclasses.asdict(self.settings) | {"weights": self.digest}
        return files.hash_json(settings, hash_plugin_source(self.settings.name))


def load_backbone_weights(settings: BackboneSettings) -> BackboneWeights:
    """Locates and hashes the weights that `settings` names. Their tensors are read on first use."""
    source = settings.weights or backbones.build_backbone(settings).default_weights
    if source == "random":
        return BackboneWeights(settings, "random", functools.partial(_create_random_variables, settings))
    path = locate_backbone_file(source)
    return BackboneWeights(
        settings,
        hash_model_file(path),
        lambda: convert_state_dict(settings, state_dict.read_state_dict(path), source),
    )


def locate_backbone_file(source: str) -> epath.Path:
    return state_dict.locate_model_file(source, _WEIGHTS_FILE, "backbone.weights")


def infer_variable_shapes(settings: BackboneSettings) -> Variables:
    """Returns the backbone's variables as `jax.ShapeDtypeStruct` leaves, without reading any weights."""
    return infer_feature_shapes(settings, _TRACE_IMAGE_SHAPE)[1]


def convert_state_dict(settings: BackboneSettings, tensors: state_dict.StateDict, source: str) -> Variables:
    """Converts a PyTorch state dict to the backbone's variables. `source` names it in error messages."""
    backbone = backbones.build_backbone(settings)
    try:
        return state_dict.convert_to_variables(
            tensors,
            infer_variable_shapes(settings),
            key_patterns=backbone.key_patterns,
            ignored_key_pattern=backbone.ignored_key_pattern,
            convert_tensor=backbone.convert_tensor,
        )
    except state_dict.StateDictMismatchError as error:
        raise UserError(
            f"{source} is not a {settings.name} ({error}); check backbone.name and backbone.weights"
        ) from error


def hash_model_file(path: epath.Path) -> str:
    return _hash_file(path, repr(path.stat()))


@functools.cache
def _hash_file(path: epath.Path, file_status: str) -> str:
    """Every stage requests the digest. `file_status` invalidates the cached one when the file changes."""
    return files.hash_bytes(path.read_bytes())


def _create_random_variables(settings: BackboneSettings) -> Variables:
    initialize = functools.partial(
        SegmentationNetwork(settings).init, method="encode_images", mutable=VARIABLE_COLLECTIONS
    )
    images = np.zeros((1, *_TRACE_IMAGE_SHAPE, 3), np.uint8)
    return jax.jit(initialize)(jax.random.key(0, impl="unsafe_rbg"), images)
