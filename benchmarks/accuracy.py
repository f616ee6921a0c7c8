"""Measures the mIoU of the default recipe: python -m benchmarks.accuracy TAGGED WEB VOC WORKDIR [ROW ...]

Each row trains on the given data, or on a degraded copy of it. The rows share their completed stages.
TAGGED has tags, WEB a subdirectory for each class, and VOC the masks to score on. See `prepare_row_inputs`.
"""

import argparse
import ast
import csv
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

import webseg_jax
from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import load_dataset
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, masks
from data_prep.imaging.transforms import LazyImage
from data_prep.importers import import_dataset
from data_prep.storage import files
from webseg_jax.evaluation.evaluator import accumulate_confusion_matrix
from webseg_jax.evaluation.metrics import compute_iou
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings

ROWS = ("tagged", "web", "both", "names", "compressed", "half-wrong", "unlabelled", "cat", "cat,dog")
_MOSAIC_CELL_SHAPE = (375, 500)
_COMPLETION_MARKER_FILE = ".complete"


def encode_compressed_image(record: Record) -> bytes:
    """Returns the image as a JPEG of quality 75, with its longer side at most 400 px."""
    pixels = images.read_image(record.image)
    return images.encode_jpeg(images.resize_image(pixels, images.limit_longer_side(pixels.shape, 400)), 75)


def write_compressed_copy(dataset: Dataset, directory: epath.Path) -> None:
    for record in dataset.records:
        files.write_bytes(directory / record.name, encode_compressed_image(record))
    rows = [(record.name, ";".join(record.tags or ())) for record in dataset.records]
    files.write_csv(directory / "labels.csv", [("image", "labels"), *rows])


def write_mislabelled_copy(dataset: Dataset, directory: epath.Path) -> None:
    """Moves 3/8 of the images to another class, which raises a label error rate of 20% to 50%."""
    rng = np.random.default_rng(0)
    for index, record in enumerate(dataset.records):
        (class_name,) = record.tags or ()
        if index % 8 < 3:
            class_name = rng.choice([name for name in dataset.classes[1:] if name != class_name])
        files.write_bytes(directory / class_name / f"{index}.jpg", record.image.read())


def write_unlabelled_copy(dataset: Dataset, directory: epath.Path) -> None:
    for index, record in enumerate(dataset.records):
        files.write_bytes(directory / f"{index}.jpg", record.image.read())


def write_renamed_copy(dataset: Dataset, directory: epath.Path) -> None:
    """Replaces each class name by `get_meaningless_name`."""
    for record in dataset.records:
        files.write_bytes(directory / record.name, record.image.read())
    rows = [
        (record.name, ";".join(map(get_meaningless_name, record.tags or ()))) for record in dataset.records
    ]
    files.write_csv(directory / "labels.csv", [("image", "labels"), *rows])


def get_meaningless_name(class_name: str) -> str:
    return f"part_{files.hash_json(class_name)[:3]}"


def write_class_subset(
    dataset: Dataset, directory: epath.Path, classes: list[str], negative_count: int
) -> None:
    """The negatives are images of the other classes, in the subdirectory `background`."""
    for record in dataset.filter_by_tags(classes).records:
        files.write_bytes(directory / record.name, record.image.read())
    others = dataset.filter_by_tags(dataset.classes, without=classes)
    for index, record in enumerate(others.sample_evenly(negative_count).records):
        files.write_bytes(directory / "background" / f"{index}.jpg", record.image.read())


def prepare_row_inputs(row: str, arguments: argparse.Namespace, directory: epath.Path) -> dict[str, Any]:
    """Returns arguments of `learn`. Another `row` is CLASS[,CLASS...][+NEGATIVE_COUNT], from WEB alone."""
    tagged_spec, web_spec = arguments.tagged, arguments.web

    def write_once(write_copy: Callable[[Dataset, epath.Path], None], dataset_spec: str) -> epath.Path:
        if not (directory / _COMPLETION_MARKER_FILE).exists():
            write_copy(import_dataset(dataset_spec), directory)
            files.write_bytes(directory / _COMPLETION_MARKER_FILE, b"")
        return directory

    match row:
        case "tagged":
            return {"data": tagged_spec}
        case "web":
            return {"sources": f"folder:{web_spec}"}
        case "both":
            return {"data": tagged_spec, "sources": f"folder:{web_spec}"}
        case "names":
            classes = import_dataset(tagged_spec).classes[1:]
            return {"classes": classes, "data": write_once(write_unlabelled_copy, tagged_spec)}
        case "meaningless":
            return {"data": write_once(write_renamed_copy, tagged_spec)}
        case "masks":
            return {"masks": arguments.masks}
        case "tagged-masks":
            return {"data": tagged_spec, "masks": arguments.masks}
        case "compressed":
            return {"data": write_once(write_compressed_copy, tagged_spec)}
        case "unlabelled":
            return {"data": write_once(write_unlabelled_copy, tagged_spec), "sources": f"folder:{web_spec}"}
        case "half-wrong":
            return {"sources": f"folder:{write_once(write_mislabelled_copy, web_spec)}"}
    names, _, negative_count = row.partition("+")
    write_subset = functools.partial(
        write_class_subset, classes=names.split(","), negative_count=int(negative_count or 0)
    )
    return {"sources": f"folder:{write_once(write_subset, web_spec)}"}


def compute_split_confusion_matrix(model: Segmenter, dataset_spec: str) -> np.ndarray:
    """Returns the confusion matrix of `webseg eval`, and fills the feature cache."""
    dataset = validation.add_content_digests(import_dataset(dataset_spec), keep_masks=True)
    records = tuple(thread_map(validation.add_image_metadata, dataset.records))
    return accumulate_confusion_matrix(model, dataclasses.replace(dataset, records=records), EngineSettings())


def write_mosaics(dataset: Dataset, directory: epath.Path, grid_size: int) -> None:
    """Arranges a multiple of 9 landscape images of `dataset` in mosaics of `grid_size` x `grid_size`."""
    landscapes = [image for image in map(LazyImage, dataset.records) if image.shape[1] > image.shape[0]]
    cell_count = grid_size**2

    def assemble_mosaic(cells: list[np.ndarray]) -> np.ndarray:
        return np.vstack(
            [np.hstack(cells[start : start + grid_size]) for start in range(0, cell_count, grid_size)]
        )

    for start in range(0, len(landscapes) // 9 * 9, cell_count):
        group = landscapes[start : start + cell_count]
        pixels = assemble_mosaic([images.resize_image(image.pixels, _MOSAIC_CELL_SHAPE) for image in group])
        mask = assemble_mosaic(
            [masks.resize_mask(image.read_ground_truth(dataset), _MOSAIC_CELL_SHAPE) for image in group]
        )
        files.write_bytes(directory / f"images/{start}.jpg", images.encode_jpeg(pixels, 95))
        files.write_bytes(directory / f"masks/{start}.png", masks.encode_mask(mask))
    files.write_bytes(directory / "classes.txt", "\n".join(dataset.classes).encode())


def print_mosaic_scores(model: Segmenter, dataset_spec: str, directory: epath.Path) -> None:
    """Scores 3 x 3 mosaics with and without tiling, and the same images individually."""
    dataset = import_dataset(dataset_spec)
    write_mosaics(dataset, directory / "1x1", grid_size=1)
    write_mosaics(dataset, directory / "3x3", grid_size=3)
    # Some 500 px tiles align with cells, which raises the score. No 450 px tile does.
    for layout, tile_size in [("1x1", 0), ("3x3", 0), ("3x3", max(_MOSAIC_CELL_SHAPE)), ("3x3", 450)]:
        scores = webseg_jax.evaluate(model.with_inference(tile=tile_size), directory / layout)
        print(f"{layout}, tile {tile_size}: {scores['miou']:.1f} on {scores['images']} images", flush=True)


def print_filter_scores(stage_directory: epath.Path, answers_path: str) -> None:
    """Scores the kept images against a CSV file with each web `image` and the classes that it `shows`."""
    with open(answers_path, newline="") as file:
        answers = {row["image"]: row["shows"].split() for row in csv.DictReader(file)}
    dataset = load_dataset(stage_directory)
    kept_count, rejected_count = (
        sum(record.name.partition("/")[0] in answers[record.name] for record in records)
        for records in (dataset.records, dataset.rejected_records)
    )
    recall = kept_count / (kept_count + rejected_count)
    print(f"  filter: recall {recall:.3f} at precision {kept_count / len(dataset):.3f}", flush=True)


def run_row(row: str, arguments: argparse.Namespace, root: epath.Path) -> Segmenter:
    """Trains once per seed, prints the mean scores, and returns the last model."""
    inputs = prepare_row_inputs(row, arguments, root / "inputs" / row)
    overrides = {key: ast.literal_eval(value) for key, value in (text.split("=") for text in arguments.set)}
    all_splits_ious = []
    last_split_ious = []
    for seed in arguments.seeds:
        config = webseg_jax.load_config(arguments.config, overrides | {"seed": seed})
        workdir = root / "runs" / f"{row}-{files.hash_json(config.to_dict())[:8]}"
        results = webseg_jax.learn(workdir=workdir, config=config, shared_workdir=root, **inputs)
        model = webseg_jax.load(workdir)
        if row == "meaningless":
            names = {get_meaningless_name(name): name for name in import_dataset(arguments.tagged).classes}
            model = dataclasses.replace(model, classes=tuple(names.get(name, name) for name in model.classes))
        specs = [f"{arguments.voc}@{split}" for split in arguments.splits] or [arguments.voc]
        matrices = [compute_split_confusion_matrix(model, spec) for spec in specs]
        all_splits_ious.append(100 * compute_iou(sum(matrices)))
        last_split_ious.append(100 * compute_iou(matrices[-1]))
    class_ious = np.mean(all_splits_ious, 0)
    seed_mious = [round(float(np.nanmean(ious)), 1) for ious in all_splits_ious]
    last_split_miou = np.nanmean(np.mean(last_split_ious, 0))
    print(f"{row}: {np.nanmean(class_ious):.1f} of {seed_mious}; last split {last_split_miou:.1f}")
    print(f"  without background: {np.nanmean(class_ious[1:]):.1f}")
    print(" ", *map("{} {:.1f}".format, model.classes, class_ious), flush=True)
    if arguments.answers and row == "web":
        stage = next(stage for stage in results["stages"] if stage["name"] == "filter")
        print_filter_scores(root / stage["folder"], arguments.answers)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tagged", "web", "voc", "workdir"):
        parser.add_argument(name)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="ROW", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--config", default="fast")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--splits", nargs="*", default=["train", "val"], help="of VOC; none scores all")
    parser.add_argument("--masks", help="the true masks of the rows `masks` and `tagged-masks`")
    parser.add_argument("--answers", metavar="CSV", help="also score the filter of the row `web`")
    parser.add_argument("--mosaics", action="store_true", help="also score the last model on mosaics")
    arguments = parser.parse_args()
    root = files.resolve_path(arguments.workdir)
    for row in arguments.rows:
        model = run_row(row, arguments, root)
    if arguments.mosaics:
        print_mosaic_scores(model, f"{arguments.voc}@{arguments.splits[-1]}", root / "mosaics")


if __name__ == "__main__":
    main()
