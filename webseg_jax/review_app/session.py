"""The review of one finished run: its images in order, their pictures, and changes to the decisions."""

import asyncio
import collections
import dataclasses
from typing import Any

import numpy as np
from etils import epath

from data_prep.datasets.class_names import build_class_lookup_table
from data_prep.datasets.dataset import Record
from data_prep.errors import UserError, require, require_choice, wrap_parse_errors
from data_prep.execution.progress import logger
from data_prep.imaging import images, masks
from data_prep.storage import files, locks
from webseg_jax import paths
from webseg_jax.pipeline.review_decisions import (
    DROPPED,
    RESTORED,
    Decision,
    apply_tags,
    load_decisions,
    save_decisions,
)
from webseg_jax.pipeline.review_index import load_review_index
from webseg_jax.review_app.model_worker import ModelWorker

PAGE_SIZE = 48
VIEWS = ("training", "rejected", "decided")
_ACTIONS = ("drop", "restore", "retag", "accept", "replace")
_JPEG_QUALITY = 88


class ConflictError(UserError):
    """A request is based on a decision or a run that has since changed."""


class ReviewSession:
    def __init__(self, workdir: epath.Path, allow_code: bool) -> None:
        self.index = load_review_index(workdir)
        self._workdir = workdir
        self._review_directory = workdir / paths.REVIEW_DIRECTORY
        self._decisions = load_decisions(workdir)  # As last read. Another server may have changed the file.
        self._worker = ModelWorker(workdir, self.index, allow_code)
        self._ranking: asyncio.Task[None] | None = None
        self._error = ""

    def start_ranking(self) -> None:
        """Starts the model in the background, unless it has been started."""
        self._ranking = self._ranking or asyncio.create_task(self._rank_images())

    async def _rank_images(self) -> None:
        try:
            await self._worker.rank_images()
        except (UserError, OSError) as error:
            self._error = str(error)
            logger.warning(f"review: {error}")

    async def close(self) -> None:
        if self._ranking:
            self._ranking.cancel()
            await asyncio.wait([self._ranking])

    def get_progress(self) -> dict[str, Any]:
        return {
            "model": self.index.model_digest,
            "image_count": len(self.index.images),
            "ranked_count": len(self._worker.certainties),
            "error": self._error,
        }

    def list_images(self, view: str, class_index: int | None, page_index: int) -> dict[str, Any]:
        """Returns one page, least certain first once all are ranked. `class_index` 0 selects untagged images.

        Images are grouped as in the last run, so that a decision does not move them between pages.
        """
        require_choice("view", view, VIEWS)
        self._decisions = load_decisions(self._workdir)
        classes = self.index.classes
        records = {image_id: image.record for image_id, image in self.index.images.items()}
        ids_by_view = {
            "training": [image_id for image_id, record in records.items() if not record.rejection_reason],
            "rejected": [image_id for image_id, record in records.items() if record.rejection_reason],
            "decided": [image_id for image_id in records if image_id in self._decisions],
        }
        ids_by_class = collections.defaultdict(list)
        for image_id in ids_by_view[view]:
            for tag in records[image_id].tags or classes[:1]:
                ids_by_class[tag].append(image_id)
        require(class_index is None or 0 <= class_index < len(classes), f"there is no class {class_index}")
        image_ids = ids_by_view[view] if class_index is None else ids_by_class[classes[class_index]]
        progress = self.get_progress()
        if progress["ranked_count"] == progress["image_count"]:
            image_ids = sorted(image_ids, key=self._worker.certainties.__getitem__)
        page_count = max(-(-len(image_ids) // PAGE_SIZE), 1)
        page_index = min(max(page_index, 0), page_count - 1)
        return progress | {
            "title": self._workdir.name,
            "classes": [
                {"name": name, "colour": f"#{colour.tobytes().hex()}", "count": len(ids_by_class[name])}
                for name, colour in zip(classes, masks.PALETTE, strict=False)
            ],
            "view_counts": {name: len(view_ids) for name, view_ids in ids_by_view.items()},
            "page_index": page_index,
            "page_count": page_count,
            "images": list(map(self._describe_image, image_ids[page_index * PAGE_SIZE :][:PAGE_SIZE])),
        }

    def _describe_image(self, image_id: str) -> dict[str, Any]:
        image = self.index.images[image_id]
        decision = self._decisions.get(image_id, Decision())
        is_rejected = bool(image.record.rejection_reason)
        can_change = not is_rejected or image.is_restorable
        return {
            "id": image_id,
            "name": image.record.name,
            "tags": apply_tags(image.record, decision, self.index.classes).tags or (),
            "certainty": self._worker.certainties.get(image_id),
            "rejection_reason": image.record.rejection_reason,
            "is_readable": bool(image.record.height),
            "is_included": decision.status != DROPPED
            and (not is_rejected or (image.is_restorable and decision.keeps_image)),
            "can_change": can_change,
            "can_label": can_change and not image.has_true_mask,
            "has_true_mask": image.has_true_mask,
            "decision": decision.to_json(),
        }

    async def get_mask(self, image_id: str, decision: Decision | None = None) -> np.ndarray:
        """Returns the accepted mask, or else the prediction, restricted to any tags that the user has set."""
        decision = decision or self._decisions.get(image_id, Decision())
        if decision.mask:
            blob = files.Blob(str(self._review_directory / decision.mask))
            lookup_table = build_class_lookup_table(decision.classes, self.index.classes)
            return lookup_table[await asyncio.to_thread(masks.read_mask, blob)]
        record = apply_tags(self.index.images[image_id].record, decision, self.index.classes)
        return await self._worker.predict_mask(image_id, None if decision.tags is None else record.tags)

    def list_mask_classes(self, mask: np.ndarray) -> list[int]:
        """Returns the indices of the foreground classes in `mask`."""
        pixel_counts = masks.count_pixels_per_class(mask)
        return [index for index in range(1, len(self.index.classes)) if pixel_counts[index]]

    async def change_decision(self, image_id: str, request: dict[str, Any]) -> dict[str, Any]:
        """Saves the result of `request["action"]`, and returns the image's new description.

        `request["model"]` and `request["expected"]` are the model and the decision that the page showed.
        """
        with wrap_parse_errors("invalid request ({})"):
            if request["model"] != self.index.model_digest:
                raise ConflictError("a new run has replaced the model; the page now shows its masks")
            expected = Decision.from_json(request["expected"])
            decision = await self._apply_action(image_id, expected, request)
        await asyncio.to_thread(self._replace_decision, image_id, expected, decision)
        self._decisions[image_id] = decision
        return self._describe_image(image_id)

    async def _apply_action(self, image_id: str, current: Decision, request: dict[str, Any]) -> Decision:
        action = request["action"]
        require_choice("action", action, _ACTIONS)
        if action == "replace":  # For undo and reset.
            decision = Decision.from_json(request["decision"])
            mask_path = self._review_directory / decision.mask
            require(not decision.mask or mask_path.exists(), f"{mask_path} is missing; accept the mask again")
            return decision
        description = self._describe_image(image_id)
        name = description["name"]
        require(description["can_change"], f"{name} cannot be used: {description['rejection_reason']}")
        if action in ("drop", "restore"):
            return dataclasses.replace(current, name=name, status=DROPPED if action == "drop" else RESTORED)
        require(description["can_label"], f"{name} has a true mask; edit that file to change its labels")
        classes = self.index.classes
        status = RESTORED if current.status else ""
        if action == "retag":
            row = {"name": name, "status": status, "tags": list(request["tags"]), "classes": classes}
            return Decision.from_json(row)
        mask = await self.get_mask(image_id, current)
        png = masks.encode_mask(mask)
        mask_path_text = f"masks/{files.hash_bytes(png)}.png"
        await asyncio.to_thread(files.write_bytes, self._review_directory / mask_path_text, png, durable=True)
        tags = tuple(classes[index] for index in self.list_mask_classes(mask))
        return Decision(name, status, tags, mask_path_text, classes)

    def _replace_decision(self, image_id: str, expected: Decision, decision: Decision) -> None:
        """An atomic compare-and-swap, which keeps the changes of other tabs and other servers."""
        with locks.lock_directory(self._review_directory, wait=True):
            decisions = load_decisions(self._workdir)
            if decisions.get(image_id, Decision()) != expected:
                raise ConflictError("this image was changed in another tab; the page now shows that change")
            decisions[image_id] = decision
            if decision == Decision():
                del decisions[image_id]
            save_decisions(self._workdir, decisions)


def render_picture(record: Record, max_size: int, mask: np.ndarray | None) -> bytes:
    """Returns a JPEG of the image, with `mask` drawn over it. A file's own bytes are never served."""
    blob = record.image
    if not blob.page_index:
        blob = dataclasses.replace(blob, data=blob.read())
        require(
            files.hash_bytes(blob.read()) == record.digest,
            f"{record.name} has changed since the run; run `webseg learn` again",
        )
    shape = images.limit_longer_side(record.shape, max_size)
    pixels = images.resize_image(images.read_image(blob, at_least=shape), shape)
    if mask is not None:
        pixels = masks.draw_overlay(pixels, masks.resize_mask(mask, shape))
    return images.encode_jpeg(pixels, _JPEG_QUALITY)
