"""The image-text prior: where CLIP finds each class from its name. It is used only during training."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from data_prep.storage import files
from webseg_jax.models import image_text
from webseg_jax.models.pretrained import BackboneWeights, hash_model_file
from webseg_jax.settings import BackboneSettings

_SETTING_NAME = "prior.weights"
_TEMPLATES = (
    "a photo of a {}.",
    "a photo of the {}.",
    "there is a {} in the scene.",
    "a cropped photo of a {}.",
)
# Phrases that compete with the classes for a patch. One that is similar to a class counts as that class.
# Similar scenery is usually a synonym ("street", "road"), but a similar object another one ("cow", "sheep").
_SCENERY_PHRASES = (
    "sky, cloud, ground, grass, field, tree, forest, bush, mountain, rock, sand, snow, water, sea, river, "
    "road, street, pavement, fence, building, house, bridge, wall, floor, ceiling, window, door, curtain, "
    "carpet, shelf, cabinet, blanket, desk, food, plant, man, woman"
).split(", ")
_OBJECT_PHRASES = (
    "dog, cat, horse, cow, sheep, bird, fish, insect, bear, elephant, monkey, deer, car, truck, bus, train, "
    "railway track, bicycle, motorcycle, airplane, boat, chair, sofa, bed, table, lamp, television, "
    "computer, keyboard, loudspeaker, phone, picture frame, sign, pole, box, bag, book, paper, plate, cup, "
    "bottle, flower, fruit, toy, ball, tool"
).split(", ")
COMPETING_PHRASES = _SCENERY_PHRASES + _OBJECT_PHRASES
_SYNONYM_THRESHOLDS = np.repeat([0.5, 0.75], [len(_SCENERY_PHRASES), len(_OBJECT_PHRASES)])


@dataclasses.dataclass(frozen=True)
class PriorSettings:
    enabled: bool = True
    weights: str = ""  # A hub repository or a directory with an OpenCLIP model; "" is the default model.

    @property
    def backbone(self) -> BackboneSettings:
        """The settings of the image tower."""
        return BackboneSettings(f"{image_text.__name__}:build_image_backbone", self.weights)


class TextPrior:
    """A model, and the phrases of each foreground class. The weights are read on first use."""

    def __init__(self, settings: PriorSettings, class_phrases: Sequence[Sequence[str]]) -> None:
        self._settings = settings
        self._class_phrases = class_phrases
        self._source = settings.weights or image_text.DEFAULT_WEIGHTS
        paths = image_text.locate_model_files(self._source, _SETTING_NAME)
        self._digest = files.hash_json([hash_model_file(path) for path in paths])
        self.fingerprint = files.hash_json(self._digest, class_phrases)

    @functools.cached_property
    def model(self) -> image_text.ImageTextModel:
        return image_text.load_image_text_model(self._source, _SETTING_NAME)

    @functools.cached_property
    def image_encoder(self) -> BackboneWeights:
        variables = {"params": {"backbone": self.model.image_variables["params"]}}
        return BackboneWeights(self._settings.backbone, self._digest, lambda: variables)

    @functools.cached_property
    def phrase_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings [P, D] of all phrases, times the logit scale, and their class indices [P]."""
        phrases = [phrase.replace("_", " ") for group in self._class_phrases for phrase in group]
        class_indices = np.array([index for index, group in enumerate(self._class_phrases, 1) for _ in group])
        texts = [template.format(phrase) for phrase in phrases + COMPETING_PHRASES for template in _TEMPLATES]
        embeddings = self.model.embed_texts(texts)
        embeddings = _normalize_rows(embeddings.reshape(-1, len(_TEMPLATES), embeddings.shape[-1]).mean(1))
        competitor_indices = assign_competitors(
            embeddings[: len(phrases)], embeddings[len(phrases) :], class_indices
        )
        return embeddings * np.float32(self.model.logit_scale), np.r_[class_indices, competitor_indices]


def assign_competitors(
    class_embeddings: np.ndarray, competitor_embeddings: np.ndarray, class_indices: np.ndarray
) -> np.ndarray:
    """Returns the class of which each of `COMPETING_PHRASES` is a synonym, or else 0 (background).

    All text embeddings share a large component, so the cosine is taken after subtracting their mean.
    """
    mean = competitor_embeddings.mean(0)
    cosines = _normalize_rows(competitor_embeddings - mean) @ _normalize_rows(class_embeddings - mean).T
    return np.where(cosines.max(1) > _SYNONYM_THRESHOLDS, class_indices[cosines.argmax(1)], 0)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
