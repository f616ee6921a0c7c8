"""Runs the model on one thread, so that the page is served while the model loads and ranks the images."""

import asyncio
import concurrent.futures
import contextlib
import functools
from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from data_prep.errors import UserError
from data_prep.execution.parallel import split_chunks
from data_prep.storage import files
from webseg_jax import paths
from webseg_jax.pipeline.review_index import ReviewIndex

if TYPE_CHECKING:
    from webseg_jax.review_app.predictions import ReviewModel

_RANKING_CHUNK_SIZE = 32  # A mask request waits for at most one chunk.
_CACHED_MASK_COUNT = 512  # At most 128 MiB.


class ModelWorker:
    def __init__(self, workdir: epath.Path, index: ReviewIndex, allow_code: bool) -> None:
        self._workdir = workdir
        self._index = index
        self._allow_code = allow_code
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self._predict_cached_mask = functools.lru_cache(_CACHED_MASK_COUNT)(self._predict_mask)
        self._pending_masks: set[asyncio.Future[np.ndarray]] = set()
        self._certainties_path = workdir / paths.REVIEW_DIRECTORY / paths.CERTAINTIES_FILE
        self._certainties_key = files.hash_json(
            index.model_digest, [(image_id, image.record.tags) for image_id, image in index.images.items()]
        )
        self.certainties = self._load_certainties()  # By image id. It grows until it has every image.

    @functools.cached_property
    def _model(self) -> "ReviewModel":
        from webseg_jax.review_app.predictions import ReviewModel  # Deferred: it imports JAX.

        return ReviewModel(self._workdir, self._index, self._allow_code)

    async def predict_mask(self, image_id: str, allowed_tags: tuple[str, ...] | None) -> np.ndarray:
        future = asyncio.wrap_future(self._executor.submit(self._predict_cached_mask, image_id, allowed_tags))
        self._pending_masks.add(future)
        future.add_done_callback(self._pending_masks.discard)
        return await future

    def _predict_mask(self, image_id: str, allowed_tags: tuple[str, ...] | None) -> np.ndarray:
        return self._model.predict_mask(self._index.images[image_id].record, allowed_tags)

    async def rank_images(self) -> None:
        """Loads the model, and completes `certainties`. If it is cancelled, the next call resumes."""
        loop = asyncio.get_running_loop()
        model = await loop.run_in_executor(self._executor, lambda: self._model)
        images = self._index.images
        self.certainties |= {image_id: 0.0 for image_id, image in images.items() if not image.record.height}
        missing_ids = [image_id for image_id in images if image_id not in self.certainties]
        try:
            for image_ids in split_chunks(missing_ids, _RANKING_CHUNK_SIZE):
                start_time = loop.time()
                records = [images[image_id].record for image_id in image_ids]
                values = await loop.run_in_executor(self._executor, model.predict_certainties, records)
                self.certainties.update(zip(image_ids, values, strict=True))
                if self._pending_masks:  # The masks on the page get half of the time.
                    await asyncio.sleep(loop.time() - start_time)
        finally:
            if missing_ids:
                content = {"key": self._certainties_key, "certainties": self.certainties}
                files.write_json(self._certainties_path, content)

    def _load_certainties(self) -> dict[str, float]:
        """Returns {} if the cache file is missing, damaged or from another run."""
        with contextlib.suppress(FileNotFoundError, UserError, KeyError, TypeError):
            content = files.read_json(self._certainties_path)
            if content["key"] == self._certainties_key:
                return content["certainties"]
        return {}
