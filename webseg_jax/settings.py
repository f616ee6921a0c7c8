"""The sections of a config, with their defaults and validation. docs/configs.md describes each key.

Field names are stored in model.json and config.json.
"""

import dataclasses
import numbers

from data_prep.arguments import as_list
from data_prep.errors import require, require_choice
from data_prep.imaging.transforms import LetterboxView, View

_MIN_INPUT_SIZE = 28
_MAX_INPUT_SIZE = 4096


def _require_at_least(name: str, value: float, minimum: float) -> None:
    require(value >= minimum, f"{name} must be at least {minimum}, got {value}")


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def _require_range(name: str, bounds: tuple[float, ...]) -> None:
    is_range = len(bounds) == 2 and all(map(_is_positive, bounds)) and bounds[0] <= bounds[1]
    require(not bounds or is_range, f"{name} must be () or a positive (minimum, maximum), got {bounds}")


@dataclasses.dataclass(frozen=True)
class BackboneSettings:
    name: str = "dinov2-small-registers"  # Or `module:function`.
    weights: str = ""  # A hub repository, a directory, a safetensors file or "random"; "" is the default.
    frozen: bool = True
    dtype: str = "bfloat16"  # A device without bfloat16 units computes in float32.
    # The remaining fields apply to ResNet and VGG.
    stride: int = 8  # The output stride, in pixels.
    dilate: bool = True  # Dilate the convolutions that follow a removed stride.
    norm: str = "frozen"  # Or "sync": batch statistics over all devices.
    scene: bool = False  # Add a strided copy of the later stages, for a head's global branch.
    fc_rates: tuple[int, ...] = ()  # VGG: the dilations of parallel pretrained fc6 and fc7 branches.
    mean_pool: bool = False  # VGG: 3 x 3 average pooling before fc6.

    def __post_init__(self) -> None:
        require(self.stride in (8, 16, 32), f"backbone.stride must be 8, 16 or 32, got {self.stride}")
        require_choice("norm", self.norm, ("frozen", "sync"))
        require_choice("dtype", self.dtype, ("bfloat16", "float32"))


@dataclasses.dataclass(frozen=True)
class HeadSettings:
    name: str = "light"  # Or `module:class`.
    width: int = 256
    dropout: float = 0.0
    smoothing: float = 0.1  # The temperature of the light head's affinity at inference; 0 turns it off.
    global_width: int = 0  # The width of a branch that adds image-level logits at every position; 0 is none.
    localizer: tuple[int, ...] = ()  # (width, kernel size) of WILSON's localizer, used only in training.

    def __post_init__(self) -> None:
        _require_at_least("head.width", self.width, 1)
        require(0 <= self.dropout < 0.99, f"head.dropout must be from 0 to 0.98, got {self.dropout}")


@dataclasses.dataclass(frozen=True)
class InputSettings:
    size: int = 336  # The side of the square training input, in pixels.
    mask_scale: int = 1  # The resolution of the loss, as a multiple of the feature map's.
    # A per-position head on a frozen backbone trains on one position in each square of this side.
    position_stride: int = 1
    # Random augmentation, for a fine-tuned backbone. With neither range, the whole image is resized.
    zoom: tuple[float, ...] = ()  # The range of the scale of a square crop.
    area: tuple[float, ...] = ()  # Instead of `zoom`: the range of a box's fraction of the image area.
    flip: bool = True
    jitter: float = 0.0  # The largest relative change of brightness, contrast and saturation.
    # Fixed (flip, zoom, JPEG quality or 0) views, for a frozen backbone or when there is no range.
    views: tuple[tuple[bool, float, int], ...] = ((False, 1.0, 0),)
    letterbox: bool = False  # The fixed views keep the aspect ratio. For classifiers only.

    def __post_init__(self) -> None:
        _require_at_least("input.size", self.size, _MIN_INPUT_SIZE)
        _require_at_least("input.mask_scale", self.mask_scale, 1)
        _require_at_least("input.position_stride", self.position_stride, 1)
        _require_range("input.zoom", self.zoom)
        _require_range("input.area", self.area)
        require(
            bool(self.views) and all(map(_is_valid_view, self.views)),
            f"input.views must be (flip, zoom of at least 1, JPEG quality or 0) triples, got {self.views}",
        )

    @property
    def fixed_views(self) -> list[View]:
        view_class = LetterboxView if self.letterbox else View
        return [view_class((self.size, self.size), *view) for view in self.views]


def _is_valid_view(view: object) -> bool:
    return isinstance(view, tuple | list) and len(view) == 3 and view[1] >= 1 and 0 <= view[2] <= 100


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    objective: str = "segmentation"  # Or `module:function`.
    steps: int = 300
    epochs: float = 0.0  # The minimum number of passes over the data; it can increase `steps`.
    batch_size: int = 16  # Over all devices.
    accumulate: int = 1  # Micro-batches per batch. Batch norm computes statistics per micro-batch.
    optimizer: str = "adamw"
    learning_rate: float = 3e-3
    head_rate: float = 1.0  # Multiplies the learning rate of the head.
    bias_rate: float = 1.0  # Multiplies the learning rate of biases.
    weight_decay: float = 0.05
    decay_all: bool = False  # Apply weight decay to biases and norm parameters as well as kernels.
    momentum: float = 0.9
    warmup: float = 0.0  # The fraction of the steps with a linear warm-up.
    prelude: float = (
        0.0  # The initial fraction of the steps without decay; the objective gets `prelude=True`.
    )
    decay_every: int = 0  # Steps between tenfold reductions; 0 selects polynomial decay to zero.
    seed: int = 0

    def __post_init__(self) -> None:
        _require_at_least("train.steps", self.steps, 1)
        _require_at_least("train.batch_size", self.batch_size, 1)
        require(
            self.accumulate > 0 and self.batch_size % self.accumulate == 0,
            f"train.accumulate must divide the batch size {self.batch_size}, got {self.accumulate}",
        )
        require(self.learning_rate > 0, f"train.learning_rate must be positive, got {self.learning_rate}")
        require(0 <= self.seed < 2**31, f"seed must be from 0 to 2**31 - 1, got {self.seed}")
        require_choice("optimizer", self.optimizer, ("adamw", "sgd", "nesterov"))

    def scale_to_batch_size(self, batch_size: int) -> "TrainSettings":
        """Returns settings that process as many images at another global batch size; 0 changes nothing.

        SGD's learning rate scales linearly up to a factor of 8 (Goyal et al. 2017) and with the square root
        beyond it. AdamW's scales with the square root. A larger batch gets a warm-up and at least 100 steps.
        """
        if batch_size in (0, self.batch_size):
            return self
        ratio = batch_size / self.batch_size
        linear_factor = 1 if self.optimizer == "adamw" else min(ratio, 8)
        steps = max(round(self.steps / ratio), min(self.steps, 100))
        return dataclasses.replace(
            self,
            batch_size=batch_size,
            steps=steps,
            learning_rate=self.learning_rate * linear_factor * (ratio / linear_factor) ** 0.5,
            warmup=max(self.warmup, 0.1 * (ratio > 1)),
            decay_every=-(-self.decay_every * steps // self.steps),
        )


@dataclasses.dataclass(frozen=True)
class CrfSettings:
    """The two kernels of a dense CRF. Spatial sigmas are in pixels, and colours range from 0 to 255."""

    smooth_weight: float = 3.0
    smooth_sigma: float = 2.0
    weight: float = 4.0
    sigma_xy: float = 55.0
    sigma_rgb: float = 3.0
    iterations: int = 10

    def __post_init__(self) -> None:
        sigmas = self.smooth_sigma, self.sigma_xy, self.sigma_rgb
        require(min(sigmas) > 0, f"CRF sigmas must be positive, got {sigmas}; weight 0 disables a kernel")
        _require_at_least("CRF iterations", self.iterations, 0)

    def scale_spatial_sigmas(self, divisor: float) -> "CrfSettings":
        """Returns the equivalent settings for an image whose sides are divided by `divisor`."""
        return dataclasses.replace(
            self, smooth_sigma=self.smooth_sigma / divisor, sigma_xy=self.sigma_xy / divisor
        )


@dataclasses.dataclass(frozen=True)
class InferenceSettings:
    size: int = 448  # The network input has about size x size pixels.
    keep_aspect: bool = False
    scales: tuple[float, ...] = (1.0,)  # Multiples of `size` whose scores are averaged.
    flip: bool = False  # Also average the scores of the mirrored image.
    tile: int = 0  # A larger image is processed in overlapping tiles of this many pixels; 0 turns it off.
    crf: bool = False
    crf_smooth: tuple[float, ...] = (3.0, 2.0)  # (weight, sigma)
    crf_bilateral: tuple[float, ...] = (4.0, 55.0, 3.0)  # (weight, sigma_xy, sigma_rgb)
    crf_iterations: int = 10

    def __post_init__(self) -> None:
        for name in ("scales", "crf_smooth", "crf_bilateral"):  # Python callers may pass a number or a list.
            object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        require(len(self.crf_smooth) == 2, f"crf_smooth must be (weight, sigma), got {self.crf_smooth}")
        require(
            len(self.crf_bilateral) == 3,
            f"crf_bilateral must be (weight, sigma_xy, sigma_rgb), got {self.crf_bilateral}",
        )
        _ = self.crf_settings  # Validates the values.
        require(self.tile == 0 or self.tile >= 64, f"tile must be 0 or at least 64 pixels, got {self.tile}")
        require(
            bool(self.scales)
            and all(
                _is_positive(s) and _MIN_INPUT_SIZE <= self.size * s <= _MAX_INPUT_SIZE for s in self.scales
            ),
            f"scales {self.scales} times size {self.size} must be from {_MIN_INPUT_SIZE} to "
            f"{_MAX_INPUT_SIZE} pixels; try 0.75,1,1.25",
        )

    @property
    def crf_settings(self) -> CrfSettings:
        smooth_weight, smooth_sigma = self.crf_smooth
        weight, sigma_xy, sigma_rgb = self.crf_bilateral
        return CrfSettings(smooth_weight, smooth_sigma, weight, sigma_xy, sigma_rgb, self.crf_iterations)


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    """How the work is executed. No result depends on these settings, so no fingerprint includes them."""

    parallel: str = "shard_map"  # Or "pmap".
    remat: bool = False  # Recompute each block in the backward pass, which saves memory.
    workers: int = 0  # Loader processes; 0 loads on threads.
    checkpoint_seconds: float = 120.0
    log_every: int = 10  # In steps.
    cache_dir: str = ""  # For features; "" is the user's cache directory or, on several hosts, the workdir.
    cache_gb: float = 20.0
    steps_per_dispatch: int = 0  # Training steps per device call; 0 selects it automatically.
    inference_batch_size: int = 0  # Images per device call outside training; 0 selects it from device memory.

    def __post_init__(self) -> None:
        require_choice("parallel", self.parallel, ("shard_map", "pmap"))
        _require_at_least("engine.log_every", self.log_every, 1)
        for name in ("workers", "steps_per_dispatch", "inference_batch_size"):
            _require_at_least(f"engine.{name}", getattr(self, name), 0)
