"""The predictor's programs as functions and shapes, for compilation without weights or images."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from webseg_jax.engine.device_function import Program
from webseg_jax.engine.feature_store import with_batch_size
from webseg_jax.engine.input_provider import cast_for_inference
from webseg_jax.inference import crf, mask_decoder, predictor, score_table, scores, views
from webseg_jax.models import backbones
from webseg_jax.models.network import (
    VARIABLE_COLLECTIONS,
    SegmentationNetwork,
    Variables,
    infer_feature_shapes,
)
from webseg_jax.settings import InferenceSettings

_COMMON_BUCKET = crf.select_bucket_shape(375, 500)
_LARGEST_BUCKET = crf.select_bucket_shape(crf.MAX_GUIDE_SIZE, crf.MAX_GUIDE_SIZE)


def infer_inference_variables(network: SegmentationNetwork, shape: tuple[int, int]) -> Variables:
    """Returns the abstract variables of `network`, in their dtypes at inference."""

    def initialize(images: jax.Array) -> Variables:
        variables = network.init(jax.random.key(0), {"image": images}, mutable=VARIABLE_COLLECTIONS)
        return cast_for_inference(dict(variables), network.backbone_settings.dtype)

    return jax.eval_shape(initialize, jax.ShapeDtypeStruct((1, *shape, 3), np.uint8))


def describe_inputs(
    network: SegmentationNetwork, shape: tuple[int, int], batch_size: int, from_features: bool
) -> dict[str, Any]:
    """Returns an abstract batch of images, or of their stored features."""
    if from_features:
        return {
            "features": with_batch_size(infer_feature_shapes(network.backbone_settings, shape)[0], batch_size)
        }
    return {"image": jax.ShapeDtypeStruct((batch_size, *shape, 3), np.uint8)}


def describe_network_function(
    name: str, function: Callable[..., Any], network: SegmentationNetwork, size: int, memory_bytes: int
) -> Program:
    """Returns the program that `Segmenter.map_network_function` runs for `function` on prepared records."""
    batch_size = predictor.select_batch_size(InferenceSettings(size), memory_bytes=memory_bytes)
    inputs = describe_inputs(network, (size, size), batch_size, network.backbone_settings.frozen)
    variables = infer_inference_variables(network, (size, size))
    return Program(name, functools.partial(function, network), (variables, inputs))


def list_predictor_programs(
    network: SegmentationNetwork,
    settings: InferenceSettings,
    memory_bytes: int,
    activation: str = "softmax",
    from_features: bool = False,
) -> list[Program]:
    """Returns the predictor's programs for square views.

    Mask decoding has one program per bucket and class count. This lists the most frequent and the largest.
    """
    batch_size = predictor.select_batch_size(settings, memory_bytes=memory_bytes)
    size_divisor = backbones.build_backbone(network.backbone_settings).multiple
    square_views = views.build_views(settings, size_divisor, aspect_index=0)
    variables = infer_inference_variables(network, square_views[0].shape)
    inputs = [describe_inputs(network, view.shape, batch_size, from_features) for view in square_views]
    score_views = functools.partial(scores.score_views, network, activation=activation)
    view_scores = jax.eval_shape(score_views, variables, inputs)

    arrange_scores = functools.partial(
        score_table.arrange_scores,
        flips=tuple(view.flip for view in square_views),
        sizes=tuple(view.shape[1] for view in view_scores),
    )
    rows = {
        "is_portrait": jax.ShapeDtypeStruct((batch_size,), bool),
        "allowed_classes": jax.ShapeDtypeStruct((batch_size, network.num_classes), bool),
    }
    arranged_batches = [jax.eval_shape(arrange_scores, view_scores, rows)[0]] * predictor.BATCHES_PER_WINDOW
    table_scores = jax.eval_shape(score_table.concatenate_batches, arranged_batches)

    decoder = mask_decoder.MaskDecoder(
        settings.crf_settings if settings.crf else None,
        min(mask_decoder.select_batch_size(network.num_classes, memory_bytes=memory_bytes), batch_size),
    )
    min_class_count = min(network.num_classes, crf.round_class_count(1))
    max_class_count = min(network.num_classes, crf.MAX_CLASS_COUNT) if settings.crf else network.num_classes
    return [
        Program("scores-from-features" if from_features else "scores", score_views, (variables, inputs)),
        Program("arrange-scores", arrange_scores, (view_scores, rows)),
        Program("join-scores", score_table.concatenate_batches, (arranged_batches,)),
        *decoder.list_programs(table_scores, _COMMON_BUCKET, min_class_count),
        *decoder.list_programs(table_scores, _LARGEST_BUCKET, max_class_count),
    ]
