"""The versions of a run's saved config.json, and the migration between them."""

from typing import Any

from etils import epath

from data_prep.errors import require
from data_prep.storage import files

CONFIG_FORMAT = 2  # Version 1 has no "format" key.

# Maps the last components of a section's path to the keys that version 2 renamed in it. () is the top level.
_VERSION_2_RENAMES: dict[tuple[str, ...], dict[str, str]] = {
    (): {"masks": "ground_truth_masks", "protocol": "eval_protocol", "masks_by": "pseudo_mask_inference"},
    ("strangers",): {"below_classes": "class_count_threshold", "share": "projection_scale"},
    ("guess",): {"sure": "confidence_threshold", "area": "min_area_fraction"},
    ("filter",): {
        "neighbours": "neighbour_count",
        "agreement": "min_neighbour_agreement",
        "likeness": "min_relative_similarity",
        "least": "min_area_fraction",
        "most": "max_area_fraction",
        "others": "max_other_class_fraction",
    },
    ("seeds",): {
        "ridge": "ridge_penalty",
        "low": "background_threshold",
        "high": "foreground_threshold",
        "doubt": "untagged_class_margin",
    },
    ("cues",): {"foreground": "foreground_threshold", "background": "background_quantile"},
    ("sec", "loss"): {"decays": "rank_pool_decays", "kernels": "crf_parameters"},
    ("later", "loss"): {"seeds": "seed_loss_weight"},
    ("replay",): {"results": "candidates_per_image"},
    ("discriminator", "selection"): {
        "accuracy": "early_stop_accuracy",
        "every": "eval_interval_steps",
        "keep": "max_images_per_class",
        "least": "min_keep_fraction",
    },
    ("captioner",): {"tokens": "max_new_tokens", "reuse": "reuse_existing"},
    ("crawl",): {
        "least_side": "min_image_size",
        "most_megabytes": "max_megabytes",
        "most_megapixels": "max_megapixels",
    },
}

# The sections that version 2 added to `fast`, with the values that disable them.
_VERSION_2_FAST_SECTIONS: dict[str, Any] = {
    "prior": {"enabled": False, "weights": ""},
    "self_training": {"enabled": False},
    "calibration": {"balance": 0.0, "foreground_bias": 0.0, "temperature": 1.0},
}


def migrate_config(stored: Any, path: epath.Path) -> dict[str, Any]:
    """Converts the contents of the config.json at `path` to the current keys, without "format"."""
    require(
        isinstance(stored, dict) and "recipe" in stored,
        f"{path} is not a saved config; give a run's config.json",
    )
    stored = {"format": 1} | stored
    files.check_format_version(stored, CONFIG_FORMAT, path)
    if stored.pop("format") != 1:
        return stored
    config = _rename_version_1_keys(stored, ())
    if isinstance(config.get("strangers"), dict):
        config["strangers"].setdefault("image_count", 0)
        return _VERSION_2_FAST_SECTIONS | config
    return config


def _rename_version_1_keys(section: dict[str, Any], section_path: tuple[str, ...]) -> dict[str, Any]:
    renames = _VERSION_2_RENAMES.get(section_path[-2:]) or _VERSION_2_RENAMES.get(section_path[-1:], {})
    return {
        renames.get(key, key): _rename_version_1_keys(value, (*section_path, key))
        if isinstance(value, dict)
        else value
        for key, value in section.items()
    }
