"""The `bootstrap` configs at a size for tests."""

import webseg_jax

NETWORK_SECTIONS = [
    *(
        f"{domain}.{network}"
        for domain in ("initial", "web")
        for network in ("foreground", "background", "sec")
    ),
    "web.fcn",
    "final",
]
INFERENCE_SECTIONS = ["inference", *(f"pseudo_mask_inference.{name}" for name in ("sec", "web_sec", "fcn"))]


def make_bootstrap_config(backbone, overrides=()):
    """Returns a built-in config with small inputs, two steps per network and no filter bounds."""
    defaults = {
        "backbone.weights": "random",
        "filter.min_area_fraction": -1,
        "filter.max_area_fraction": 2,
        "filter.max_other_class_fraction": 2,
        "filter.per_class": 3,
    }
    for section in NETWORK_SECTIONS:
        defaults |= {f"{section}.input.size": 32, f"{section}.train.batch_size": 4}
        defaults |= {f"{section}.train.steps": 2, f"{section}.train.epochs": 0}
    for section in INFERENCE_SECTIONS:
        defaults |= {f"{section}.size": 48, f"{section}.scales": 1.0, f"{section}.keep_aspect": False}
    return webseg_jax.load_config(f"bootstrap:{backbone}", defaults | dict(overrides))
