"""Supplies the crawler, which must not import JAX, with the explicit-image classifier."""

import functools
from collections.abc import Sequence

import numpy as np

from data_prep.crawl.explicit_screening import ExplicitClassifier
from data_prep.crawl.settings import CrawlSettings


def create_explicit_filter(settings: CrawlSettings) -> ExplicitClassifier | None:
    """Returns None if the filter is disabled. JAX and the weights are loaded at the first download."""
    if not settings.explicit_filter:
        return None

    @functools.cache
    def load_classifier() -> ExplicitClassifier:
        from webseg_jax.inference.explicit_filter import ExplicitImageFilter

        return ExplicitImageFilter(settings.explicit_filter_weights, settings.explicit_prompts)

    def classify_images(images: Sequence[np.ndarray]) -> list[bool]:
        return load_classifier()(images)

    return classify_images
