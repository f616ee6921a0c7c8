"""Estimates the disk space that a run needs."""

import jax

from webseg_jax.engine.input_provider import get_feature_bytes
from webseg_jax.models.network import infer_feature_shapes
from webseg_jax.pipeline.graph import Stage
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.settings import EngineSettings

_MASK_BYTES = 5_000
_WEB_IMAGE_BYTES = 300_000
_PRIOR_FEATURE_BYTES = 204_000  # Of the default image-text model.
_FLOAT32_BYTES = 4
_PROBE_SHAPE = (56, 56)
# The model, and two checkpoints that each hold it and the optimizer's two moments.
_FINE_TUNED_WEIGHT_COPIES = 7


def estimate_disk_usage(stages: list[Stage], inputs: RunInputs, engine: EngineSettings) -> dict[str, int]:
    """Returns the bytes that running `stages` adds to the `workdir`, and at most to the feature `cache`."""
    download_count = inputs.crawl_settings.per_class * len(inputs.queries) if inputs.needs_crawl else 0
    local_datasets = [
        *inputs.datasets,
        *inputs.mask_datasets,
        *inputs.list_local_web_datasets(inputs.queries),
    ]
    image_count = sum(map(len, local_datasets)) + download_count
    workdir_bytes = download_count * _WEB_IMAGE_BYTES
    cached_views = set()
    for stage in stages:
        if (plan := stage.training_plan) is None:
            workdir_bytes += image_count * _MASK_BYTES
            continue
        _, variable_shapes = infer_feature_shapes(plan.backbone, _PROBE_SHAPE)
        weight_bytes = _FLOAT32_BYTES * sum(leaf.size for leaf in jax.tree.leaves(variable_shapes))
        if plan.backbone.frozen:
            workdir_bytes += weight_bytes
            cached_views |= {
                (plan.backbone, plan.config.input.size, view) for view in plan.config.input.views
            }
        else:
            workdir_bytes += weight_bytes * _FINE_TUNED_WEIGHT_COPIES
    bytes_per_image = sum(get_feature_bytes(backbone, (size, size)) for backbone, size, _ in cached_views)
    if inputs.has_prior and cached_views:
        bytes_per_image += _PRIOR_FEATURE_BYTES
    return {"workdir": workdir_bytes, "cache": min(image_count * bytes_per_image, int(engine.cache_gb * 1e9))}
