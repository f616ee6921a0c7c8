"""`webseg caption`: generates a caption for each image of a dataset that has none."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import save_dataset
from data_prep.errors import UserError, capture_user_error, require
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import track_progress
from data_prep.importers import import_dataset, load_dataset_captions
from data_prep.importers.captions import CAPTIONS_FILE, read_captions
from data_prep.language.captioner import Captioner
from data_prep.language.settings import CaptionSettings
from data_prep.storage import files, object_store, ownership


def attach_captions(dataset: Dataset, captions_by_path: Mapping[str, str]) -> Dataset:
    """Sets the caption of each record whose image path is in `captions_by_path`."""
    records = (r.replace(caption=captions_by_path.get(r.image.path, r.caption)) for r in dataset.records)
    return dataclasses.replace(dataset, records=tuple(records))


def generate_missing_captions(dataset: Dataset, directory: epath.Path, settings: CaptionSettings) -> Dataset:
    """Captions the records that have none. Each batch is cached in `directory`, by image digest."""
    cache_directory = directory / f"captions-{_hash_settings(settings)}"

    def read_cached_captions() -> dict[str, str]:
        batches = (
            files.read_json(cache_directory / n) for n in object_store.list_file_sizes(cache_directory)
        )
        return {digest: text for batch in batches for digest, text in batch.items()}

    def generate_captions(records: Sequence[Record]) -> Iterator[tuple[str, str]]:
        if not records:
            return
        captioner = Captioner(settings)
        decoded = thread_map(lambda record: (record.digest, captioner.load_image(record.image)), records)
        pending = iter(track_progress(decoded, "captions", len(records)))
        while pixels_by_digest := dict(itertools.islice(pending, settings.batch_size)):
            batch = dict(zip(pixels_by_digest, captioner(list(pixels_by_digest.values())), strict=True))
            files.write_json(cache_directory / f"{min(batch)}.json", batch, durable=True)
            yield from batch.items()

    records = [r if settings.reuse_existing else r.replace(caption=None) for r in dataset.records]
    captions_by_digest = process_group.run_on_main_process(read_cached_captions)
    missing = {r.digest: r for r in records if r.caption is None and r.digest not in captions_by_digest}
    captions_by_digest |= dict(process_group.flat_map_shards(generate_captions, list(missing.values())))
    captioned = (r.replace(caption=captions_by_digest[r.digest]) if r.caption is None else r for r in records)
    return dataclasses.replace(dataset, records=tuple(captioned))


def _hash_settings(settings: CaptionSettings) -> str:
    """The digest names existing cache directories, so these keys must never change."""
    values = {
        "model": settings.model,
        "prompt": settings.prompt,
        "prefix": settings.prefix,
        "tokens": settings.max_new_tokens,
        "batch_size": 0,
        "reuse": settings.reuse_existing,
    }
    return files.hash_json(values)[:16]


def caption(
    data: epath.PathLike,
    out: epath.PathLike,
    captions: epath.PathLike | None = None,
    *,
    model: str = CaptionSettings.model,
    prompt: str = CaptionSettings.prompt,
    prefix: str = CaptionSettings.prefix,
    tokens: int = CaptionSettings.max_new_tokens,
    batch_size: int = CaptionSettings.batch_size,
    reuse: bool = CaptionSettings.reuse_existing,
) -> Dataset:
    """Writes `data` with a caption for each image as the prepared dataset `out`, with a `captions.jsonl`.

    With `reuse`, existing captions are taken from the dataset, from a `captions.jsonl` in or beside it, and
    from the file `captions`. See `CaptionSettings` for the other arguments. Repeating the call resumes it.
    """
    settings = CaptionSettings(
        model=model,
        prompt=prompt,
        prefix=prefix,
        max_new_tokens=tokens,
        batch_size=batch_size,
        reuse_existing=reuse,
    )
    output_directory = files.resolve_path(out)
    dataset = import_dataset(data)
    captions_by_path = load_dataset_captions(data)
    if captions:
        captions_by_path |= read_captions(files.resolve_path(captions))
    require(output_directory != files.resolve_path(data), f"{out} is the input; set --out to a new directory")
    process_group.run_on_main_process(
        lambda: ownership.claim_output_directory(output_directory, ownership.OutputKind.CAPTIONS)
    )
    dataset = validation.add_content_digests(attach_captions(dataset, captions_by_path), keep_masks=False)
    dataset = generate_missing_captions(_reject_undecodable_images(dataset), output_directory, settings)
    process_group.run_on_main_process(lambda: _save_captioned_dataset(dataset, output_directory))
    return dataset


def _reject_undecodable_images(dataset: Dataset) -> Dataset:
    """Also removes the masks, which are not part of the output."""

    def get_decode_error(record: Record) -> str:
        result = capture_user_error(validation.add_image_metadata, record)
        return str(result) if isinstance(result, UserError) else ""

    errors = process_group.flat_map_shards(functools.partial(thread_map, get_decode_error), dataset.records)
    records = (
        record.replace(mask=None, mask_digest="", rejection_reason=error)
        for record, error in zip(dataset.records, errors, strict=True)
    )
    return Dataset.from_records(dataset.classes, [*records, *dataset.rejected_records])


def _save_captioned_dataset(dataset: Dataset, directory: epath.Path) -> None:
    files.write_jsonl(
        directory / CAPTIONS_FILE, ({"image": r.image.path, "caption": r.caption} for r in dataset.records)
    )
    save_dataset(dataset, directory)
