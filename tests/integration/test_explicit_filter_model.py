"""The filter with the default model. A harmless prompt takes the place of the unsafe ones."""

import cv2
import numpy as np

from webseg_jax.inference.explicit_filter import ExplicitImageFilter


def test_filter_rejects_only_images_that_match_prompt(single_device):
    checkerboard = np.kron(np.indices((8, 8)).sum(0) % 2, np.full((30, 30), 255)).astype(np.uint8)
    circle = cv2.circle(np.full((200, 300, 3), 255, np.uint8), (150, 100), 70, (255, 0, 0), cv2.FILLED)
    image_filter = ExplicitImageFilter(unsafe_prompts=("a black and white checkerboard pattern",))
    assert image_filter([np.dstack([checkerboard] * 3), circle]) == [True, False]
