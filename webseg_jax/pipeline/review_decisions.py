"""The user's decisions from `webseg review`: their stored format, and their effect on a dataset."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from etils import epath

from data_prep.datasets.class_names import match_classes
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import wrap_parse_errors
from data_prep.storage import files
from webseg_jax import paths

FORMAT = 1
DROPPED = "dropped"
RESTORED = "restored"
DROPPED_FOR_BASE_MODEL = "dropped-for-base-model"  # `extend` inherits drops. This status is never stored.
DROP_REASONS = {DROPPED: "dropped in review", DROPPED_FOR_BASE_MODEL: "dropped in the base model's review"}
_MASK_PATH_PATTERN = re.compile(r"masks/[0-9a-f]{32}\.png")


@dataclasses.dataclass(frozen=True)
class Decision:
    """The decision on one image. The default instance changes nothing."""

    name: str = ""  # The image's name, for readers of the file.
    status: str = ""  # DROPPED, RESTORED, or "" to leave the image to the recipe.
    tags: tuple[str, ...] | None = None  # The members of `classes` that the image shows.
    mask: str = ""  # The accepted mask, relative to the review directory. Its values index `classes`.
    classes: tuple[str, ...] = ()  # The model's classes when `tags` and `mask` were set.

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> "Decision":
        """Raises a TypeError or a ValueError for an invalid `row`."""
        values: dict[str, Any] = {
            key: tuple(value) if type(value) is list else value for key, value in row.items()
        }
        decision = cls(**values)
        if decision.status not in ("", DROPPED, RESTORED):
            raise ValueError(f"status is {decision.status!r}")
        if decision.mask and not (_MASK_PATH_PATTERN.fullmatch(decision.mask) and decision.classes):
            raise ValueError(f"mask is {decision.mask!r}")
        if not isinstance(decision.classes, tuple) or not all(type(name) is str for name in decision.classes):
            raise TypeError(f"classes is {decision.classes!r}")
        if decision.tags is not None and not (
            isinstance(decision.tags, tuple) and set(decision.tags) <= set(decision.classes[1:])
        ):
            raise ValueError(f"tags {decision.tags!r} is not a list of members of classes")
        return decision

    def to_json(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def keeps_image(self) -> bool:
        """Whether the image is trained on even if a filter rejects it. Tagging an image implies that."""
        return self.status == RESTORED or (self.status != DROPPED and self.tags is not None)


Decisions: TypeAlias = Mapping[str, Decision]  # By the digest of the image.


def load_decisions(workdir: epath.Path) -> dict[str, Decision]:
    """Returns {} if `workdir` has not been reviewed."""
    path = workdir / paths.REVIEW_DIRECTORY / paths.DECISIONS_FILE
    if not path.exists():
        return {}
    content = files.read_json(path)
    files.check_format_version(content, FORMAT, path)
    with wrap_parse_errors(f"{path} has an invalid entry ({{}}); correct it as docs/formats.md describes"):
        return {digest: Decision.from_json(row) for digest, row in content["images"].items()}


def save_decisions(workdir: epath.Path, decisions: Decisions) -> None:
    """Writes one decision per line. The caller holds the lock of the review directory."""
    lines = ",\n".join(
        f" {json.dumps(digest)}: {json.dumps(decision.to_json(), ensure_ascii=False)}"
        for digest, decision in decisions.items()
    )
    text = f'{{"format": {FORMAT}, "images": {{\n{lines}\n}}}}\n'
    # A file name that is not UTF-8 has lone surrogates, which this error handler writes as JSON escapes.
    data = text.encode(errors="backslashreplace")
    files.write_bytes(workdir / paths.REVIEW_DIRECTORY / paths.DECISIONS_FILE, data, durable=True)


def apply_drops_and_tags(dataset: Dataset, decisions: Decisions) -> Dataset:
    """Rejects the dropped images, and sets the tags of the retagged ones that have no mask."""

    def apply_decision(record: Record) -> Record:
        decision = decisions.get(record.digest, Decision())
        if decision.status in DROP_REASONS:
            return record.replace(rejection_reason=DROP_REASONS[decision.status])
        return record if record.mask else apply_tags(record, decision, dataset.classes)

    updated = Dataset.from_records(dataset.classes, map(apply_decision, dataset.records))
    return dataset.replace(
        records=updated.records, rejected_records=dataset.rejected_records + updated.rejected_records
    )


def apply_tags(record: Record, decision: Decision, classes: tuple[str, ...]) -> Record:
    """Sets the tags of `decision`. A class that was added after the decision keeps the record's tag."""
    if decision.tags is None:
        return record
    class_indices = dict(zip(decision.classes, match_classes(decision.classes, classes), strict=True))
    added_classes = set(classes[1:]) - {classes[index] for index in class_indices.values()}
    tags = {classes[class_indices[tag]] for tag in decision.tags} | added_classes & set(record.tags or ())
    has_incomplete_tags = bool(added_classes) and record.has_incomplete_tags
    if has_incomplete_tags and not tags:
        return record.replace(tags=None)
    return record.replace(
        tags=tuple(name for name in classes[1:] if name in tags), is_web_image=has_incomplete_tags
    )


def restore_records(dataset: Dataset, decisions: Decisions) -> Dataset:
    """Moves the rejected records that the user has restored or tagged to the end of `records`."""
    updated = Dataset.from_records(
        dataset.classes,
        (
            record.replace(rejection_reason="")
            if decisions.get(record.digest, Decision()).keeps_image
            else record
            for record in dataset.rejected_records
        ),
    )
    return dataset.replace(
        records=dataset.records + updated.records, rejected_records=updated.rejected_records
    )
