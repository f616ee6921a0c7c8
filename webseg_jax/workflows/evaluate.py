"""The `eval` workflow: scores a model on images that it was not trained on."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from data_prep.datasets.dataset import Dataset
from data_prep.datasets.validation import add_content_digests
from data_prep.errors import UserError, format_list, require, require_choice, wrap_parse_errors
from data_prep.execution.progress import logger
from data_prep.storage import files
from webseg_jax import paths
from webseg_jax.engine.input_provider import release_features
from webseg_jax.evaluation import evaluator
from webseg_jax.evaluation.near_duplicates import exclude_near_duplicates, load_training_hashes
from webseg_jax.segmenter import Segmenter, load
from webseg_jax.settings import EngineSettings


def evaluate(
    model: Segmenter | epath.PathLike,
    data: epath.PathLike,
    protocol: str = "whole",
    *,
    class_map: Mapping[str, str] | None = None,
    keep_near_duplicates: bool = False,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Scores `model`, a `Segmenter` or a path that `load` opens with `allow_code`, on `data`.

    Classes are matched by name, or by `class_map` from data classes to model classes. The `wilson` protocol
    scores a centre crop at one scale without the CRF. Near-duplicates of training images are excluded
    unless `keep_near_duplicates` is set. Features that `learn` cached are reused, and no others are written.

    The result has these keys, with scores in percent:

    - `miou`, and `iou` by class name. For data with tags only, they are replaced by the mean `f1`, and by
      `presence`, which has the `precision`, `recall` and number of `tagged` images by class name.
    - `images`: the number of scored images.
    - `unmatched_classes`: the names that only the `model` or only the `data` has. They count as background.
    - `near_duplicate_count`: the number of excluded images, or None if they were not searched for.
    - `twins`: the name of the matching training image, by the name of each excluded image.
    - `protocol`: the scored region and the inference settings.
    """
    require_choice("protocol", protocol, evaluator.PROTOCOLS)
    segmenter = load(model, allow_code)
    dataset = evaluator.load_validation_dataset(data, segmenter.classes, class_map)
    training_hashes = {} if keep_near_duplicates else load_training_hashes(segmenter)
    if not training_hashes:
        scores = _score_with_cached_features(segmenter, dataset, protocol)
        return scores | {"near_duplicate_count": None, "twins": {}}

    remaining, near_duplicates = exclude_near_duplicates(dataset, training_hashes)
    require(
        len(remaining) > 0,
        f"every image of {data} is a near-duplicate of a training image; use held-out images, or pass "
        "--keep-near-duplicates to score the training images",
    )
    if near_duplicates:
        pairs = format_list(f"{name} ({training_name})" for name, training_name in near_duplicates.items())
        logger.warning(f"excluded from the score as near-duplicates of training images: {pairs}")
    scores = _score_with_cached_features(segmenter, remaining, protocol)
    return scores | {"near_duplicate_count": len(dataset) - len(remaining), "twins": near_duplicates}


def _score_with_cached_features(model: Segmenter, dataset: Dataset, protocol: str) -> dict[str, Any]:
    if not model.backbone.frozen:
        return evaluator.evaluate_dataset(model, dataset, protocol)
    hashed_dataset = add_content_digests(dataset, keep_masks=True)  # The cache's keys are the digests.
    if hashed_dataset.rejected_records:
        raise UserError(hashed_dataset.rejected_records[0].rejection_reason)
    engine = EngineSettings(cache_dir=_find_cache_directory(model.workdir), cache_gb=0)
    try:
        return evaluator.evaluate_dataset(model, hashed_dataset, protocol, engine)
    finally:
        release_features()


def _find_cache_directory(workdir: epath.Path | None) -> str:
    """Returns the feature cache of the run in `workdir` if it exists, or else "" for the default one."""
    if workdir is None or not (config_path := workdir / paths.CONFIG_FILE).exists():
        return ""
    with wrap_parse_errors(f"{config_path} is malformed ({{}}); restore the file"):
        configured_directory = files.read_json(config_path)["engine"]["cache_dir"]
        directory = files.resolve_path(configured_directory or workdir / paths.FEATURES_DIRECTORY)
    return str(directory) if directory.exists() else ""
