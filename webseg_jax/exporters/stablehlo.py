"""Serializes a model's prediction function with `jax.export`, as StableHLO that runs without webseg."""

import functools

import jax
import jax.numpy as jnp

from webseg_jax.exporters import graph
from webseg_jax.segmenter import Segmenter

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialize_stablehlo(model: Segmenter) -> bytes:
    """Returns bytes for `jax.export.deserialize`. The image's height and width are symbolic."""
    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width, 3"), jnp.uint8)
    predict_mask = jax.jit(functools.partial(graph.predict_mask, model))
    return bytes(jax.export.export(predict_mask, platforms=_PLATFORMS)(image).serialize())
