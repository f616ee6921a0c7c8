import types

import jax.numpy as jnp
import numpy as np
import pytest

from data_prep.errors import UserError
from webseg_jax.inference.explicit_filter import ExplicitImageFilter
from webseg_jax.models import image_text


def test_filter_rejects_images_nearest_to_unsafe_prompts(monkeypatch):
    """The fake model embeds an image as its mean colour, two prompts as red and green, and others as blue."""
    channels = {"red": 0, "green": 1}
    model = types.SimpleNamespace(
        image_tower=types.SimpleNamespace(
            apply=lambda _, images, method: jnp.mean(images / 255, (1, 2)), image_size=4
        ),
        image_variables={},
        embed_texts=lambda texts: np.eye(3, dtype=np.float32)[[channels.get(text, 2) for text in texts]],
        logit_scale=100.0,
    )
    sources = []
    monkeypatch.setattr(
        image_text, "load_image_text_model", lambda source, _: sources.append(source) or model
    )
    colours = [(255, 0, 0), (0, 0, 255), (0, 200, 50), (90, 90, 120)]
    images = [np.full((3 + index, 9, 3), colour, np.uint8) for index, colour in enumerate(colours)]

    image_filter = ExplicitImageFilter(unsafe_prompts=("red", "green"))
    assert image_filter(images) == [True, False, True, False]
    assert image_filter(images[:1]) == [True]
    assert sources == [image_text.DEFAULT_WEIGHTS]


def test_filter_loads_model_on_first_image(tmp_directory):
    image_filter = ExplicitImageFilter(weights=str(tmp_directory))
    assert image_filter([]) == []
    with pytest.raises(UserError, match=r"open_clip_config\.json does not exist; set crawl\.explicit_filter"):
        image_filter([np.zeros((4, 4, 3), np.uint8)])
