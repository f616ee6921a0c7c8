"""Runs a device function on the backbone features of many images, and on their image-text logits."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.imaging.transforms import View
from webseg_jax.engine import batching
from webseg_jax.engine.batching import BatchedFunction
from webseg_jax.engine.device_function import Program
from webseg_jax.engine.devices import PyTree
from webseg_jax.engine.feature_store import with_batch_size
from webseg_jax.engine.input_provider import InputProvider, list_feature_programs
from webseg_jax.models import image_text
from webseg_jax.models.layers import Features
from webseg_jax.models.network import infer_feature_shapes
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.ops.affinity import propagate_by_affinity
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.settings import BackboneSettings, EngineSettings
from webseg_jax.stages.text_prior import COMPETING_PHRASES, PriorSettings, TextPrior

Arrays = dict[str, Any]
RecordDescriber = Callable[[Record], Arrays]

DEFAULT_TEMPERATURE = 0.1  # Of the feature affinity.

_MOMENT_SAMPLE_SIZE = 256
_PRIOR_STEP_COUNT = 3


@dataclasses.dataclass(frozen=True)
class FeatureBatch:
    """The argument of a mapped function. XLA computes the affinity once, however often it is used."""

    constants: Arrays
    inputs: Arrays  # `features`, and the arrays that describe each record.
    temperature: float  # Of the affinity.
    dtype: str

    @property
    def features(self) -> Array:
        """The standardized feature map, float32 [B, h, w, D]."""
        feature_map = self.inputs["features"]["map"].astype(jnp.float32)
        return (feature_map - self.constants["mean"]) * self.constants["inverse_std"]

    @property
    def saliency(self) -> Array:
        """The smoothed and standardized saliency, [B, h, w, 1]."""
        saliency = self.inputs["features"]["saliency"][..., None].astype(jnp.float32)
        return standardize_maps(self.propagate_maps(saliency, 1))

    @property
    def has_prior(self) -> bool:
        return "phrase_logits" in self.inputs

    @property
    def prior_logits(self) -> Array:
        """[B, h, w, C]: the logit of each class's best phrase. CLIP's patches are smoothed by affinity."""
        logits = self.inputs["phrase_logits"]
        logits = jax.image.resize(logits, (*self.features.shape[:3], logits.shape[-1]), "bilinear")
        logits = self.propagate_maps(logits, _PRIOR_STEP_COUNT)
        return jnp.where(self.constants["class_phrases"], logits[..., None, :], -1e4).max(-1)

    def propagate_maps(self, maps: Array, step_count: int) -> Array:
        features = self.features.astype(resolve_compute_dtype(self.dtype))
        return propagate_by_affinity(features, maps, self.temperature, step_count)


BatchFunction = Callable[[FeatureBatch], PyTree]


def standardize_maps(maps: Array) -> Array:
    """Gives each map of [B, h, w, C] the mean 0 and the variance 1."""
    return jax.nn.standardize(maps - maps.mean((1, 2), keepdims=True), (1, 2))


class FeatureMapper:
    """All processes construct it, which caches the features of `dataset`."""

    def __init__(
        self,
        engine: EngineSettings,
        dataset: Dataset,
        backbone: BackboneWeights,
        size: int,
        temperature: float,
        prior: TextPrior | None = None,
    ) -> None:
        self.prior = prior
        self._options: dict[str, Any] = {"temperature": temperature, "dtype": backbone.settings.dtype}
        self._provider = InputProvider(backbone, engine)
        self._view = View((size, size))
        self._batch_size = self._provider.get_batch_size(self._view.shape)
        self._provider.populate_cache(dataset.records, lambda _: [self._view])
        sample = self._provider.iterate_features(
            dataset.sample_evenly(_MOMENT_SAMPLE_SIZE).records, self._view
        )
        mean, mean_square = np.mean(list(self._run_function(compute_moments, (), sample)), 0)
        inverse_std = 1 / np.sqrt(np.maximum(mean_square - mean**2, 0) + 1e-5)
        self._constants = {"mean": mean, "inverse_std": inverse_std}
        if prior:
            self._prior_provider = InputProvider(prior.image_encoder, engine)
            self._prior_view = View((prior.model.image_tower.image_size,) * 2)
            self._prior_provider.populate_cache(dataset.records, lambda _: [self._prior_view])
            self._constants["class_phrases"] = (
                np.arange(len(dataset.classes))[:, None] == prior.phrase_table[1]
            )

    def map_records(
        self,
        function: BatchFunction,
        records: Sequence[Record],
        constants: Arrays | None = None,
        describe_record: RecordDescriber = lambda _: {},
        uses_prior: bool = True,
    ) -> Iterator[Any]:
        """Yields the result of `function` for each record, on this process alone."""
        all_features = self._provider.iterate_features(records, self._view)
        rows = thread_map(describe_record, records, chunk=8)
        examples: Iterable[Arrays] = (
            {"features": features} | row for row, features in zip(rows, all_features, strict=True)
        )
        if self.prior and uses_prior:
            # This is a separate program, as an image's two kinds of features may be on different devices.
            embeddings = self._prior_provider.iterate_features(records, self._prior_view)
            all_logits = self._run_function(compute_phrase_logits, self.prior.phrase_table[0], embeddings)
            examples = (
                example | {"phrase_logits": logits}
                for example, logits in zip(examples, all_logits, strict=True)
            )
        bound_function = functools.partial(_call_with_batch, function, **self._options)
        return self._run_function(bound_function, self._constants | (constants or {}), examples)

    def gather_results(
        self, function: BatchFunction, records: Sequence[Record], **options: Any
    ) -> np.ndarray:
        """Like `map_records`, but all processes share the work, and each gets the stacked results."""
        return np.array(
            process_group.flat_map_shards(lambda shard: self.map_records(function, shard, **options), records)
        )

    def _run_function(
        self, function: Callable[[PyTree, PyTree], PyTree], constants: PyTree, examples: Iterable[PyTree]
    ) -> Iterator[Any]:
        items = ((None, [example]) for example in examples)
        return (output for _, (output,) in BatchedFunction(function, constants, self._batch_size)(items))


def _call_with_batch(function: BatchFunction, constants: Arrays, inputs: Arrays, **options: Any) -> PyTree:
    return function(FeatureBatch(constants, inputs, **options))


def compute_moments(_: PyTree, features: Features) -> Array:
    """Returns [B, 2, D]: the means of each image's features and of their squares."""
    feature_map = features["map"].astype(jnp.float32)
    return jnp.stack([feature_map.mean((1, 2)), (feature_map**2).mean((1, 2))], 1)


def compute_phrase_logits(phrase_embeddings: Array, features: Features) -> Array:
    return features["map"].astype(jnp.float32) @ phrase_embeddings.T


class MapperPrograms:
    """Describes the programs of a `FeatureMapper`, for compilation without data or weights."""

    def __init__(
        self, backbone: BackboneSettings, size: int, class_count: int, has_prior: bool, memory_bytes: int
    ) -> None:
        self.class_count = class_count
        self.has_prior = has_prior
        self._dtype = backbone.dtype
        self._batch_size = batching.select_network_batch_size((size, size), memory_bytes=memory_bytes)
        features = with_batch_size(infer_feature_shapes(backbone, (size, size))[0], self._batch_size)
        self.map_shape = features["map"].shape[1:3]
        self.feature_width = features["map"].shape[-1]
        self._inputs: Arrays = {"features": features}
        self._constants = dict.fromkeys(("mean", "inverse_std"), np.zeros(self.feature_width, np.float32))
        self.shared_programs = [Program("moments", compute_moments, ((), features))]
        if has_prior:
            settings = PriorSettings().backbone
            shape = (image_text.build_default_towers()[0].image_size,) * 2
            embeddings = with_batch_size(infer_feature_shapes(settings, shape)[0], self._batch_size)
            phrase_count = class_count - 1 + len(COMPETING_PHRASES)
            arguments = (
                jax.ShapeDtypeStruct((phrase_count, embeddings["map"].shape[-1]), np.float32),
                embeddings,
            )
            self._inputs["phrase_logits"] = jax.eval_shape(compute_phrase_logits, *arguments)
            self._constants["class_phrases"] = np.zeros((class_count, phrase_count), bool)
            self.shared_programs += [
                *(
                    p._replace(name=f"prior-{p.name}")
                    for p in list_feature_programs(settings, shape, memory_bytes)
                ),
                Program("prior-phrases", compute_phrase_logits, arguments),
            ]

    def describe_program(
        self, name: str, function: BatchFunction, constants: Arrays | None = None, row: Arrays | None = None
    ) -> Program:
        """`row` is an example of the arrays that describe one record."""
        rows = {key: np.stack([value] * self._batch_size) for key, value in (row or {}).items()}
        arguments = jax.eval_shape(lambda *x: x, self._constants | (constants or {}), self._inputs | rows)
        bound_function = functools.partial(
            _call_with_batch, function, temperature=DEFAULT_TEMPERATURE, dtype=self._dtype
        )
        return Program(name, bound_function, arguments)
