"""`webseg pack`: writes any dataset as ArrayRecord shards that TFDS opens."""

import contextlib
import io
import itertools
import math
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, capture_user_error, require
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import logger, track_progress
from data_prep.imaging import images
from data_prep.importers import import_dataset
from data_prep.importers.tfds import INFO_FILE
from data_prep.storage import files, object_store, ownership

SPLIT = "train"
FORMAT = "1.0.0"
_DATASET_NAME = "webseg_pack"
_SHARD_NAME_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def pack(data: epath.PathLike, out: epath.PathLike, shard_size: int = 1024) -> int:
    """Writes the images, tags, masks and captions of `data` to `out`, in shards of `shard_size` images.

    Returns the number of images. An unreadable image is skipped with a warning. `tfds:OUT` reads the result.
    """
    import tensorflow_datasets as tfds

    output_directory = files.resolve_path(out)
    dataset = import_dataset(data)
    require(
        not (output_directory / INFO_FILE).exists(),
        f"{out} already holds a dataset; set --out to a new directory",
    )
    ownership.claim_output_directory(output_directory, ownership.OutputKind.PACK)
    features = _build_features(dataset)
    template = tfds.core.ShardedFileTemplate(
        output_directory, _SHARD_NAME_TEMPLATE, _DATASET_NAME, SPLIT, "array_record"
    )
    results = thread_map(lambda record: _serialize_example(dataset, record, features), dataset.records)
    examples = iter(track_progress(results, "packing", len(dataset)))
    shard_lengths = []
    byte_count = 0
    for path in template.sharded_filepaths(math.ceil(len(dataset) / shard_size)):
        shard = list(filter(None, itertools.islice(examples, shard_size)))
        files.write_bytes(path, _encode_shard(shard))
        shard_lengths.append(len(shard))
        byte_count += sum(map(len, shard))

    files.write_bytes(
        output_directory / "classes.txt", "".join(f"{name}\n" for name in dataset.classes).encode()
    )
    identity = tfds.core.DatasetIdentity(
        _DATASET_NAME, tfds.core.Version(FORMAT), str(output_directory), __name__
    )
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo(SPLIT, shard_lengths, byte_count, template)]))
    with tempfile.TemporaryDirectory() as temporary_directory:
        info.write_to_directory(temporary_directory)
        # INFO_FILE marks the dataset as complete, so it is written last.
        for name in sorted(
            object_store.list_directory(temporary_directory), key=lambda name: name == INFO_FILE
        ):
            files.write_bytes(output_directory / name, epath.Path(temporary_directory, name).read_bytes())
    return sum(shard_lengths)


def _build_features(dataset: Dataset) -> Any:
    import tensorflow_datasets as tfds

    features = {
        "image": tfds.features.Image(),
        "file_name": tfds.features.Text(),
        "labels": tfds.features.Sequence(tfds.features.ClassLabel(names=dataset.classes[1:])),
        "unlabelled": tfds.features.Scalar(np.bool_),
        "web": tfds.features.Scalar(np.bool_),
        "caption": tfds.features.Text(),
    }
    if dataset.has_all_masks:
        features["mask"] = tfds.features.Image(shape=(None, None, 1))
    return tfds.features.FeaturesDict(features)


def _serialize_example(dataset: Dataset, record: Record, features: Any) -> bytes | None:
    """Returns None if the image is unreadable."""
    result = capture_user_error(validation.add_image_metadata, record)
    if isinstance(result, UserError):
        logger.warning(f"skipped: {result}")
        return None
    example: dict[str, Any] = {
        "image": _encode_portable_image(record.image),
        "file_name": record.name.encode(errors="replace"),
        "labels": [index - 1 for index in dataset.get_class_indices(record.tags)],
        "unlabelled": record.tags is None,
        "web": record.is_web_image,
        "caption": record.caption or "",
    }
    if "mask" in features:  # Grey, because TFDS would convert a palette to RGB.
        example["mask"] = _encode_png(dataset.read_mask(result))
    return features.serialize_example(example)


def _encode_portable_image(blob: files.Blob) -> io.BytesIO:
    """Returns the original file if TFDS decodes it upright and opaque, and else a PNG of its pixels."""
    with images.open_image(blob) as image:
        is_portable = image.format in ("JPEG", "PNG") and images.is_upright_opaque_8_bit(image)
    return io.BytesIO(blob.read()) if is_portable else _encode_png(images.read_image(blob))


def _encode_png(pixels: np.ndarray) -> io.BytesIO:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    buffer.seek(0)
    return buffer


def _encode_shard(examples: Iterable[bytes]) -> bytes:
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.TemporaryDirectory() as temporary_directory:
        path = epath.Path(temporary_directory, "shard")
        # With a larger group, reading one example would also read its neighbours.
        with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1,uncompressed")) as writer:
            for example in examples:
                writer.write(example)
        return path.read_bytes()
