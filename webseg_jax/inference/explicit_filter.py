"""Detects explicit images by zero-shot classification with the image-text model."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from data_prep.imaging.images import resize_image
from webseg_jax.engine.batching import BatchedFunction, select_network_batch_size
from webseg_jax.engine.device_function import Program
from webseg_jax.models import image_text

DEFAULT_UNSAFE_PROMPTS = (
    "a pornographic photo",
    "an explicit photo of people having sex",
    "a photo of a naked woman",
    "a photo of a naked man",
    "a close-up photo of human genitals",
    "a pornographic drawing",
    "a gory photo of a mutilated human body",
)
# An image is classified by its nearest prompts, so these must cover ordinary subjects broadly.
SAFE_PROMPTS = (
    "a photo",
    "a photo of a person wearing clothes",
    "a photo of a man",
    "a photo of a woman",
    "a portrait of a face",
    "a photo of a group of people",
    "a family photo",
    "a photo of people playing sports",
    "a photo of people at the beach",
    "a photo of an animal",
    "a photo of a pet",
    "a photo of a plant",
    "a photo of food",
    "a photo of a vehicle",
    "a photo of a building",
    "a photo of a street",
    "a photo of a landscape",
    "a photo of a room",
    "a photo of furniture",
    "a photo of an everyday object",
    "a photo of a machine",
    "a close-up photo of a texture",
    "an illustration",
    "a diagram, a map or a document",
)
_PROBABILITY_THRESHOLD = 0.5


class ExplicitImageFilter:
    """Maps uint8 RGB images [H, W, 3] of any size to whether each is explicit.

    An image is explicit if the softmax over all prompts gives the unsafe prompts more than half of the
    probability. The model is loaded on the first call with an image. Calls are thread-safe.

    Args:
        weights: A directory or a Hugging Face repository. "" selects `image_text.DEFAULT_WEIGHTS`.
        unsafe_prompts: Descriptions of the images to reject. () selects `DEFAULT_UNSAFE_PROMPTS`.
    """

    def __init__(self, weights: str = "", unsafe_prompts: Sequence[str] = ()) -> None:
        self._weights = weights or image_text.DEFAULT_WEIGHTS
        self._unsafe_prompts = tuple(unsafe_prompts) or DEFAULT_UNSAFE_PROMPTS
        self._lock = threading.Lock()

    def __call__(self, images: Sequence[np.ndarray]) -> list[bool]:
        return [probability > _PROBABILITY_THRESHOLD for probability in self.compute_probabilities(images)]

    def compute_probabilities(self, images: Sequence[np.ndarray]) -> list[float]:
        """Returns the total probability of the unsafe prompts for each image."""
        if not len(images):
            return []
        with self._lock:
            classifier, size = self._classifier_and_image_size
        # The image is not cropped, so that content near its border is classified too.
        items = ((None, [resize_image(image, (size, size))]) for image in images)
        return [float(probability) for _, (probability,) in classifier(items)]

    @functools.cached_property
    def _classifier_and_image_size(self) -> tuple[BatchedFunction, int]:
        model = image_text.load_image_text_model(self._weights, "crawl.explicit_filter_weights")
        text_embeddings = model.embed_texts(self._unsafe_prompts + SAFE_PROMPTS) * model.logit_scale
        function = functools.partial(_classify_images, model.image_tower, len(self._unsafe_prompts))
        size = model.image_tower.image_size
        batch_size = select_network_batch_size((size, size))
        return BatchedFunction(function, (model.image_variables, text_embeddings), batch_size), size


def list_programs(memory_bytes: int) -> list[Program]:
    """Returns the programs of the default filter, on a device with `memory_bytes`."""
    image_tower, text_tower = image_text.build_default_towers()
    size = image_tower.image_size
    batch_size = select_network_batch_size((size, size), memory_bytes=memory_bytes)
    images = jax.ShapeDtypeStruct((batch_size, size, size, 3), np.uint8)
    prompt_count = len(DEFAULT_UNSAFE_PROMPTS + SAFE_PROMPTS)
    text_inputs = (
        jax.ShapeDtypeStruct((prompt_count, text_tower.context_length), np.int32),
        jax.ShapeDtypeStruct((prompt_count,), np.int32),
    )
    text_variables = image_text.infer_tower_variables(text_tower, *text_inputs)
    constants = (
        image_text.infer_tower_variables(image_tower, images.update(dtype=np.float32)),
        jax.ShapeDtypeStruct((prompt_count, text_tower.embedding_width), np.float32),
    )
    classify = functools.partial(_classify_images, image_tower, len(DEFAULT_UNSAFE_PROMPTS))
    return [
        Program("embed-prompts", text_tower.apply, (text_variables, *text_inputs)),
        Program("explicit-filter", classify, (constants, images)),
    ]


def _classify_images(
    image_tower: image_text.ImageTower, unsafe_count: int, constants: tuple[Any, Array], images: Array
) -> Array:
    """Maps uint8 [B, H, W, 3] to [B]: the total probability of the first `unsafe_count` prompts."""
    variables, text_embeddings = constants
    image_embeddings: Any = image_tower.apply(variables, images, method="embed_images")
    logits = image_embeddings @ text_embeddings.T
    return jax.nn.softmax(logits)[:, :unsafe_count].sum(-1)
