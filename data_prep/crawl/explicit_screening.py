"""Applies an explicit-image classifier to downloads, in batches. The caller supplies the classifier."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from data_prep.crawl.image_store import ImageStore
from data_prep.crawl.journal import Journal
from data_prep.crawl.sources import DirectorySource
from data_prep.errors import UserError, capture_user_error
from data_prep.imaging import images
from data_prep.storage.files import Blob

# Maps uint8 RGB images [H, W, 3] to one flag each. It blocks, and may raise `UserError`.
ExplicitClassifier = Callable[[Sequence[np.ndarray]], list[bool]]

EXPLICIT_REASON = "explicit content"
_BATCH_SIZE = 32
_MIN_DECODED_SHAPE = (224, 224)


@dataclasses.dataclass
class _PendingImage:
    blob: Blob
    is_explicit: bool | None = None


class ExplicitImageScreener:
    """Runs one batch at a time in a thread. The images that arrive meanwhile form the next batch."""

    def __init__(self, classifier: ExplicitClassifier) -> None:
        self._classifier = classifier
        self._lock = asyncio.Lock()
        self._queue: list[_PendingImage] = []
        self._classifier_error: UserError | None = None

    async def is_explicit(self, blob: Blob) -> bool:
        image = _PendingImage(blob)
        self._queue.append(image)
        async with self._lock:
            while image.is_explicit is None:
                if self._classifier_error:
                    raise self._classifier_error
                batch = self._queue[:_BATCH_SIZE]
                del self._queue[:_BATCH_SIZE]
                self._classifier_error = await asyncio.to_thread(capture_user_error, self._classify, batch)
        return image.is_explicit

    async def remove_explicit_images(self, journal: Journal, store: ImageStore) -> None:
        """Screens the images that an earlier run downloaded without a classifier."""
        file_names = [
            image.file_name
            for image in journal.iterate_images()
            if image.hit.source != DirectorySource.name and store.has_file(image.file_name)
        ]
        flags = await asyncio.gather(*(self.is_explicit(Blob(store.get_path(name))) for name in file_names))
        for file_name, is_explicit in zip(file_names, flags, strict=True):
            if is_explicit:
                store.remove_image(file_name, EXPLICIT_REASON)

    def _classify(self, batch: list[_PendingImage]) -> None:
        flags = self._classifier([images.read_image(image.blob, _MIN_DECODED_SHAPE) for image in batch])
        for image, is_explicit in zip(batch, flags, strict=True):
            image.is_explicit = bool(is_explicit)
