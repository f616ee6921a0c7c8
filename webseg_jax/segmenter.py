"""A trained model: predict, save and load. docs/formats.md describes the stored format."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image

from data_prep.datasets.dataset import Record
from data_prep.errors import UserError, require
from data_prep.imaging.image_arguments import ImageArgument, map_image_argument
from data_prep.imaging.masks import draw_overlay
from data_prep.imaging.tiling import ProbabilityMaps
from data_prep.imaging.transforms import LazyImage, View
from data_prep.storage import files, hub, model_card
from data_prep.storage.ownership import OutputKind, claim_output_directory
from webseg_jax.config import parse_settings
from webseg_jax.engine import devices, tuning
from webseg_jax.engine.batching import BatchedFunction
from webseg_jax.engine.device_function import DeviceConstants, KeyedCache
from webseg_jax.engine.input_provider import InputProvider, cast_for_inference
from webseg_jax.fingerprint import compute_fingerprint
from webseg_jax.inference import scores, views
from webseg_jax.inference.mask_decoder import DecodedMask
from webseg_jax.inference.predictor import ErrorHandler, MaskOptions, Predictor
from webseg_jax.models import backbones
from webseg_jax.models.network import SegmentationNetwork, Variables, select_variables
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.ops.platform import use_kernel_choices
from webseg_jax.paths import MODEL_DIRECTORY, TRAINING_HASHES_FILE
from webseg_jax.settings import BackboneSettings, EngineSettings, HeadSettings, InferenceSettings

FORMAT = 1
METADATA_FILE = "model.json"
_WEIGHTS_FILE = "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Segmenter:
    classes: tuple[str, ...]  # The name of each mask value; `background` is 0.
    backbone: BackboneSettings
    head: HeadSettings
    inference: InferenceSettings
    activation: str
    backbone_digest: str  # Of the weights that training started from.
    weights_data: bytes = dataclasses.field(repr=False)  # The content of the safetensors file.
    digest: str  # Of that file.
    replay_captions: tuple[tuple[str, str], ...] = ()  # (class, caption) pairs that `extend` searches for.
    workdir: epath.Path | None = None  # The run that trained the model, if it was loaded from there.
    batch_size: int = 0  # Images per device call; 0 selects it from device memory. It is not saved.
    card: str = dataclasses.field(default="", repr=False, compare=False)  # The model card, in Markdown.
    # Parsed weights and compiled functions. Copies that differ only in their settings share them.
    _cache: KeyedCache = dataclasses.field(default_factory=KeyedCache, repr=False, compare=False)

    @classmethod
    def from_variables(
        cls,
        classes: tuple[str, ...],
        initial_weights: BackboneWeights,
        head: HeadSettings,
        inference: InferenceSettings,
        variables: Variables,
        activation: str = "softmax",
    ) -> "Segmenter":
        tensors = {key: np.ascontiguousarray(leaf) for key, leaf in flatten_dict(variables, sep="/").items()}
        data = safetensors.numpy.save(tensors)
        return cls(
            classes=classes,
            backbone=dataclasses.replace(initial_weights.settings, weights=""),  # No local path is saved.
            head=head,
            inference=inference,
            activation=activation,
            backbone_digest=initial_weights.digest,
            weights_data=data,
            digest=files.hash_bytes(data),
        )

    def predict(self, image: ImageArgument, *, threshold: float = 0.0) -> Any:
        """Returns uint8 [H, W], indices into `classes`.

        `image` is a path, the bytes of an image file, a PIL image, or a uint8 array: grey [H, W], RGB
        [H, W, 3] or RGBA [H, W, 4]. A list or other iterable of those gives a list, and an array
        [N, H, W, channels] gives [N, H, W]; both run in batches.

        A pixel becomes background if `predict_probabilities` gives its class less than `threshold`.
        """
        options = MaskOptions(threshold=threshold or None)
        return map_image_argument(
            lambda images: (mask for _, mask in self.predict_masks(images, options=options)), image
        )

    def predict_probabilities(self, image: ImageArgument) -> Any:
        """Like `predict`, but returns the class probabilities before the CRF, float32 [H, W, C]."""
        predictor = self._create_predictor(None)
        return map_image_argument(
            lambda images: (result for _, result in predictor.predict_probabilities(images)), image
        )

    def predict_overlay(self, image: ImageArgument, *, threshold: float = 0.0) -> Any:
        """Like `predict`, but returns the mask drawn over the image as a PIL image, or a list of them."""
        options = MaskOptions(threshold=threshold or None)

        def draw_overlays(images: Iterable[LazyImage]) -> Iterator[Image.Image]:
            for lazy_image, mask in self.predict_masks(images, options=options):
                yield Image.fromarray(draw_overlay(lazy_image.pixels, mask))

        return map_image_argument(draw_overlays, image)

    def predict_masks(
        self,
        images: Iterable[LazyImage],
        engine: EngineSettings | None = None,
        on_error: ErrorHandler | None = None,
        options: MaskOptions = MaskOptions(),
    ) -> Iterator[tuple[LazyImage, np.ndarray]]:
        """Yields each image with its mask, in order. Unreadable images go to `on_error`, or else raise.

        With `engine`, a frozen backbone's features are stored for the records that have a content digest.
        """
        results = self._create_predictor(engine).predict_masks(images, options, on_error)
        return ((image, result.mask) for image, result in results)

    def predict_masks_with_confidence(
        self, images: Iterable[LazyImage], threshold: float = 0.0, on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[LazyImage, DecodedMask]]:
        """Like `predict_masks`, but each mask comes with the confidence of its classes."""
        return self._create_predictor(None).predict_masks(images, MaskOptions(threshold=threshold), on_error)

    def iterate_probability_maps(
        self, images: Iterable[LazyImage], engine: EngineSettings | None = None
    ) -> Iterator[tuple[LazyImage, ProbabilityMaps]]:
        """Yields each image with its class probabilities at the network's resolution, in order."""
        return self._create_predictor(engine).predict_maps(images)

    def map_network_function(
        self,
        records: Sequence[Record],
        view: View,
        engine: EngineSettings,
        function: Callable[..., Any],
        **static_arguments: Hashable,
    ) -> Iterator[Any]:
        """Yields `function(network, variables, inputs, **static_arguments)` for a view of each record."""
        provider = InputProvider(self.backbone_weights, engine)
        items = ((None, [inputs]) for inputs in provider.iterate_inputs(records, view))
        results = self._get_function(function, **static_arguments)(items, provider.get_batch_size(view.shape))
        return (output for _, (output,) in results)

    def with_inference(self, settings: InferenceSettings | None = None, **changes: Any) -> "Segmenter":
        """Returns the model with other inference settings, such as `scales=(0.75, 1.0), flip=True`."""
        return dataclasses.replace(self, inference=dataclasses.replace(settings or self.inference, **changes))

    def with_batch_size(self, batch_size: int) -> "Segmenter":
        """Returns the model with `batch_size` images per device call; 0 selects it from device memory."""
        require(batch_size >= 0, f"batch_size must be at least 0, got {batch_size}")
        return dataclasses.replace(self, batch_size=batch_size)

    def build_inference_views(self, aspect_index: int) -> list[View]:
        return views.build_views(self.inference, self._size_divisor, aspect_index)

    @property
    def variables(self) -> Variables:
        return self._cache.get(
            self.digest, lambda: unflatten_dict(safetensors.numpy.load(self.weights_data), sep="/")
        )

    @property
    def network(self) -> SegmentationNetwork:
        return SegmentationNetwork(self.backbone, self.head, len(self.classes))

    @property
    def backbone_weights(self) -> BackboneWeights:
        # Fine-tuning changed the backbone, so only the model's own digest identifies it.
        digest = self.backbone_digest if self.backbone.frozen else self.digest
        return BackboneWeights(self.backbone, digest, lambda: select_variables(self.variables, "backbone"))

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self._build_metadata())

    def save(self, directory: epath.PathLike) -> None:
        """Writes a self-contained model directory. It must be new, empty or a model that webseg saved."""
        directory = files.resolve_path(directory)
        claim_output_directory(directory, OutputKind.MODEL, "save()")
        files.write_bytes(directory / _WEIGHTS_FILE, self.weights_data, durable=True)
        model_card.write_card(directory, self.card or model_card.render_card(self.classes))
        files.write_json(directory / METADATA_FILE, self._build_metadata(), durable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle omits the cache, which holds locks and device state."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["_cache"]
        return functools.partial(Segmenter, **values), ()

    @functools.cached_property
    def _size_divisor(self) -> int:
        return backbones.build_backbone(self.backbone).multiple

    def _get_function(self, function: Callable[..., Any], **static_arguments: Hashable) -> BatchedFunction:
        def create_constants() -> DeviceConstants:
            return DeviceConstants(lambda: cast_for_inference(self.variables, self.backbone.dtype))

        def create_function() -> BatchedFunction:
            constants = self._cache.get((self.digest, self.backbone), create_constants)
            bound_function = functools.partial(function, self.network, **static_arguments)
            with use_kernel_choices(tuning.load_tuned_choices(self.backbone, tuning.FEATURES_WORKLOAD)):
                return BatchedFunction(bound_function, constants)

        key = (self.digest, self.backbone, self.head, len(self.classes), function, *static_arguments.items())
        return self._cache.get(key, create_function)

    def _create_predictor(self, engine: EngineSettings | None) -> Predictor:
        return Predictor(
            score_views=self._get_function(scores.score_views, activation=self.activation).device_function,
            provider=InputProvider(self.backbone_weights, engine),
            select_views=lambda image: self.build_inference_views(views.get_aspect_index(image.shape)),
            settings=self.inference,
            class_count=len(self.classes),
            is_softmax=self.activation == "softmax",
            precompilations=self._cache.get("precompilations", KeyedCache),
            requested_batch_size=self.batch_size or (engine.inference_batch_size if engine else 0),
        )

    def _build_metadata(self) -> dict[str, Any]:
        metadata = {
            "format": FORMAT,
            "classes": self.classes,
            "activation": self.activation,
            "backbone_digest": self.backbone_digest,
            "digest": self.digest,
            "backbone": dataclasses.asdict(self.backbone),
            "head": dataclasses.asdict(self.head),
            "inference": dataclasses.asdict(self.inference),
        }
        return metadata | ({"memory": self.replay_captions} if self.replay_captions else {})


def load(model: epath.PathLike | Segmenter, allow_code: bool = False) -> Segmenter:
    """Opens a work directory, its `model/` directory, or the hub repository `hf://OWNER/NAME[@REVISION]`.

    A `Segmenter` is returned unchanged. A model with a user's own backbone or head names code to import,
    which requires `allow_code`.
    """
    if isinstance(model, Segmenter):
        return model
    devices.initialize_runtime()
    directory = _locate_model(model)
    metadata_path = directory / METADATA_FILE
    metadata = files.read_json(metadata_path)
    files.check_format_version(metadata, FORMAT, metadata_path)
    try:
        segmenter = Segmenter(
            classes=tuple(metadata["classes"]),
            backbone=parse_settings(BackboneSettings, metadata["backbone"]),
            head=parse_settings(HeadSettings, metadata["head"]),
            inference=parse_settings(InferenceSettings, metadata["inference"]),
            activation=metadata["activation"],
            backbone_digest=metadata["backbone_digest"],
            weights_data=_read_weights(directory / _WEIGHTS_FILE, metadata["digest"]),
            digest=metadata["digest"],
            replay_captions=tuple((name, caption) for name, caption in metadata.get("memory", ())),
            workdir=directory.parent if (directory.parent / TRAINING_HASHES_FILE).exists() else None,
            card=model_card.read_card(directory),
        )
    except KeyError as error:
        raise UserError(f"{metadata_path} has no key {error}; restore the file") from error
    for name in (segmenter.backbone.name, segmenter.head.name):
        if ":" in name and not allow_code:
            raise UserError(
                f"{model} imports the code {name}; if you trust it, pass --allow-code (allow_code=True)"
            )
    return segmenter


def _locate_model(model: epath.PathLike) -> epath.Path:
    """Returns the directory that holds `METADATA_FILE`. A model on the hub is downloaded first."""
    if str(model).startswith(hub.PREFIX):
        directory = hub.download_repository(str(model), (METADATA_FILE, _WEIGHTS_FILE, model_card.CARD_FILE))
        hint = "upload the content of a `model/` directory to the root of the repository"
    else:
        directory = files.resolve_path(model)
        hint = "give the work directory of a finished `webseg learn`"
    for candidate in (directory, directory / MODEL_DIRECTORY):
        if (candidate / METADATA_FILE).exists():
            return candidate
    raise UserError(f"{model} contains no model; {hint}")


def _read_weights(path: epath.Path, expected_digest: str) -> bytes:
    if not path.exists() or files.hash_bytes(data := path.read_bytes()) != expected_digest:
        raise UserError(f"{path} is missing, damaged or from another model; restore it from a copy")
    return data
