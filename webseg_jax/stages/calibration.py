"""Trains a head, and then adjusts its classifier, so that rare classes and uncertain regions survive."""

import dataclasses

import numpy as np

from data_prep.datasets.dataset import Dataset
from data_prep.errors import require
from data_prep.execution.parallel import thread_map
from data_prep.imaging import masks
from data_prep.storage.files import Blob
from webseg_jax.models.network import Variables
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages import training
from webseg_jax.stages.context import StageContext

_SAMPLE_SIZE = 1024
_MAX_LOGIT_OFFSET = 2.0


@dataclasses.dataclass(frozen=True)
class CalibrationSettings:
    # A class with r times fewer pixels than the average class gains balance * log(r) in its logit.
    balance: float = 0.5
    # Every class gains this in its logit against background, as the CRF shrinks uncertain regions.
    foreground_bias: float = 0.7
    # Divides the logits. A head that is trained on hard masks is overconfident, which weakens the CRF.
    temperature: float = 2.0

    def __post_init__(self) -> None:
        require(self.balance >= 0, f"calibration.balance must be at least 0, got {self.balance}")
        require(self.temperature > 0, f"calibration.temperature must be positive, got {self.temperature}")


def compute_logit_offsets(class_areas: np.ndarray, balance: float) -> np.ndarray:
    """Returns the logit adjustment (Menon et al. 2021) of the rare classes. Background is not adjusted."""
    ratios = np.maximum(class_areas[1:].mean(), 1e-9) / np.maximum(class_areas[1:], 1e-9)
    return np.r_[0, np.clip(balance * np.log(ratios), 0, _MAX_LOGIT_OFFSET)].astype(np.float32)


def measure_class_areas(dataset: Dataset) -> np.ndarray:
    """Returns each class's summed fraction of the image area, over a sample of the masks."""

    def measure_areas(blob: Blob) -> np.ndarray:
        mask = masks.read_mask(blob)
        return masks.count_pixels_per_class(mask)[: len(dataset.classes)] / mask.size

    blobs = [record.mask for record in dataset.sample_evenly(_SAMPLE_SIZE).records if record.mask]
    return np.sum(list(thread_map(measure_areas, blobs)), 0)


def train_calibrated_network(
    context: StageContext,
    initial_model: training.InitialModel,
    dataset: Dataset,
    *,
    config: training.TrainingConfig,
    calibration: CalibrationSettings,
) -> Segmenter:
    """Like `train_network`. A head without a linear layer named `classifier` is not adjusted."""

    def calibrate_classifier(variables: Variables) -> Variables:
        head = variables["params"]["head"]
        if "bias" not in head.get("classifier", {}):
            return variables
        offsets = compute_logit_offsets(measure_class_areas(dataset), calibration.balance)
        offsets[1:] += calibration.foreground_bias
        classifier = head["classifier"] | {"bias": head["classifier"]["bias"] + offsets}
        classifier = {name: value / np.float32(calibration.temperature) for name, value in classifier.items()}
        return variables | {"params": variables["params"] | {"head": head | {"classifier": classifier}}}

    variables = training.train_variables(context, initial_model, (dataset,), config)
    return training.build_segmenter(dataset.classes, initial_model, config, calibrate_classifier(variables))
