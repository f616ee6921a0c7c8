"""Resumable shards of masks, written by all processes."""

import io
import itertools
import tarfile
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import parse_record, serialize_record
from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import logger, track_progress
from data_prep.storage import files, object_store
from data_prep.storage.files import Blob

LabelledRecord = tuple[Record, bytes | None]  # A record, and its new mask as a PNG.


def relabel_dataset(
    dataset: Dataset,
    directory: epath.Path,
    label_records: Callable[[list[Record]], Iterator[LabelledRecord]],
    description: str,
    shard_size: int = 0,
) -> Dataset:
    """Passes the records through `label_records`, and stores the masks in `directory`/shards.

    `label_records` yields one result per record, in order. Intact shards of an earlier run are reused, and
    the others are divided among the processes. `shard_size` defaults to between 16 and 256 records.
    """
    shard_size = shard_size or min(max(len(dataset) // 64, 16), 256)
    shards = [dataset.records[start : start + shard_size] for start in range(0, len(dataset), shard_size)]
    index_paths = [directory / "shards" / f"{shard_index:06d}.jsonl" for shard_index in range(len(shards))]
    thread_count = object_store.get_io_thread_count(directory)

    def is_intact(shard_index: int) -> bool:
        return _is_shard_intact(index_paths[shard_index], shards[shard_index], str(directory))

    def write_shards(shard_indices: Sequence[int]) -> None:
        if records := [record for shard_index in shard_indices for record in shards[shard_index]]:
            results = iter(track_progress(label_records(records), description, len(records)))
            for shard_index in shard_indices:
                shard_results = [next(results) for _ in shards[shard_index]]
                _write_shard(shard_results, index_paths[shard_index], str(directory))
            assert next(results, None) is None

    file_names = set(
        process_group.run_on_main_process(lambda: object_store.list_directory(directory / "shards"))
    )
    existing_indices = [index for index, path in enumerate(index_paths) if path.name in file_names]
    intact_flags = process_group.flat_map_shards(
        lambda shard_indices: thread_map(is_intact, shard_indices, thread_count), existing_indices
    )
    intact_indices = set(itertools.compress(existing_indices, intact_flags))
    if corrupt_count := len(existing_indices) - len(intact_indices):
        logger.warning(f"{description}: recomputing {corrupt_count} corrupt shards")
    process_group.map_shards(
        write_shards, [index for index in range(len(shards)) if index not in intact_indices]
    )
    rows = itertools.chain.from_iterable(thread_map(files.read_jsonl, index_paths, thread_count))
    stored_records = (
        parse_record(row, str(directory), {record.digest: record})
        for row, record in zip(rows, dataset.records, strict=True)
    )
    return Dataset.from_records(dataset.classes, stored_records)


def _is_shard_intact(index_path: epath.Path, records: Sequence[Record], directory: str) -> bool:
    """Returns whether the index lists exactly `records`, and each mask has its recorded digest."""
    try:
        stored_records = [parse_record(row, directory, {}) for row in files.read_jsonl(index_path)]
        if [record.digest for record in stored_records] != [record.digest for record in records]:
            return False
        masks = [(record.mask, record.mask_digest) for record in stored_records if record.mask]
        archive = memoryview(Blob(str(index_path.with_suffix(".tar"))).read() if masks else b"")
    except UserError:
        return False
    return all(
        files.hash_bytes(bytes(archive[mask.offset :][: mask.size])) == digest for mask, digest in masks
    )


def _write_shard(results: list[LabelledRecord], index_path: epath.Path, directory: str) -> None:
    """Writes the masks as a tar file, then the index, whose presence marks the shard as complete."""
    archive_path = index_path.with_suffix(".tar")
    buffer = io.BytesIO()
    rows = []
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for record, png in results:
            if png is not None:
                member = tarfile.TarInfo(f"{record.digest}.png")
                member.size = len(png)
                mask = Blob(str(archive_path), offset=buffer.tell() + tarfile.BLOCKSIZE, size=len(png))
                archive.addfile(member, io.BytesIO(png))
                record = record.replace(mask=mask, mask_digest=files.hash_bytes(png))
            elif record.mask:
                record = record.replace(mask=None, mask_digest="")
            rows.append(serialize_record(record, directory))
    if any(png for _, png in results):
        files.write_bytes(archive_path, buffer.getvalue())
    files.write_jsonl(index_path, rows)
