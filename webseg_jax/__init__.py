"""webseg: a semantic segmenter from class names, noisy web images and tagged photos.

The public functions are imported when first used, so that importing the package loads no JAX.
"""

import importlib
from typing import Any

from data_prep import __version__
from data_prep.errors import UserError

_MODULE_BY_FUNCTION = {
    "bench": "webseg_jax.workflows.bench",
    "caption": "data_prep.language.captions",
    "check_sources": "webseg_jax.workflows.crawl",
    "clean": "webseg_jax.workflows.clean",
    "compare_benches": "webseg_jax.workflows.bench",
    "compile_programs": "webseg_jax.workflows.compile_only",
    "crawl": "webseg_jax.workflows.crawl",
    "demo": "webseg_jax.workflows.demo",
    "dense_crf": "webseg_jax.inference.dense_crf",
    "distribute": "webseg_jax.engine.distributed",
    "evaluate": "webseg_jax.workflows.evaluate",
    "export": "webseg_jax.workflows.export",
    "extend": "webseg_jax.workflows.learn",
    "grabcut": "data_prep.grabcut",
    "inspect": "webseg_jax.workflows.inspect",
    "learn": "webseg_jax.workflows.learn",
    "load": "webseg_jax.segmenter",
    "load_config": "webseg_jax.config",
    "lower_steps": "webseg_jax.workflows.compile_only",
    "pack": "data_prep.exporters.tfds",
    "predict": "webseg_jax.workflows.predict",
    "review": "webseg_jax.workflows.review",
    "sweep": "webseg_jax.workflows.sweep",
    "tune": "webseg_jax.workflows.tune",
}
__all__ = ["UserError", "__version__", *_MODULE_BY_FUNCTION]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_FUNCTION[name]), name)
