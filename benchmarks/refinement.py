"""Benchmarks the dense CRF against pydensecrf, and GrabCut against the paper's loop, on every core.

`benchmarks.compare` times both on synthetic scenes. For throughput and agreement on real images:

    python -m benchmarks.refinement crf MODEL DATA_WITH_MASKS [--images N]
    python -m benchmarks.refinement grabcut MODEL TAGGED_DATA [--images N]
"""

import argparse
import dataclasses
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
from tabulate import tabulate

import webseg_jax
from benchmarks.crf_peer import predict_pydensecrf_mask
from benchmarks.timing import BenchmarkOptions, Measurement, time_call
from data_prep import grabcut
from data_prep.datasets import synthetic
from data_prep.datasets.class_names import build_class_lookup_table
from data_prep.execution.parallel import get_cpu_count, thread_map
from data_prep.imaging.masks import VOID
from data_prep.imaging.transforms import LazyImage
from data_prep.importers import import_dataset
from webseg_jax.settings import CrfSettings

CLASS_COUNT = 21
PAPER_GRABCUT_SETTINGS = grabcut.GrabCutSettings(runs=100, iterations=5, side=0, settled=0)

CrfInput = tuple[np.ndarray, np.ndarray]  # An image [H, W, 3] and coarse probabilities [h, w, C].
GrabCutInput = tuple[np.ndarray, np.ndarray, list[int]]  # An image, its mask and its class indices.


@dataclasses.dataclass(frozen=True)
class CrfCase:
    settings: CrfSettings
    # If set, no class can be pruned, and `dense_crf` is called from one thread instead of one per core.
    is_worst_case: bool = False


CRF_CASES = {
    "sec": CrfCase(CrfSettings(smooth_sigma=3, weight=10, sigma_xy=80, sigma_rgb=13)),
    "final": CrfCase(CrfSettings()),
    "all-classes": CrfCase(CrfSettings(), is_worst_case=True),
}


def benchmark_synthetic_crf(case_name: str, options: BenchmarkOptions) -> Iterator[Measurement]:
    """Measures a case of `CRF_CASES` on synthetic scenes with two objects and pixel noise."""
    case = CRF_CASES[case_name]
    size = options.size or 500
    inputs = []
    for seed in range(options.images or 4 * get_cpu_count()):
        rng = np.random.default_rng(seed)
        class_names = list(rng.choice(synthetic.CLASSES[1:], 2))
        image, mask = synthetic.render_scene(rng, class_names, (size * 3 // 4, size))
        logits = 8 * cv2.resize(np.eye(CLASS_COUNT, dtype=np.float32)[mask[::4, ::4]], (32, 32))
        weights = np.exp(logits + rng.normal(0, 0.7, logits.shape), dtype=np.float32)
        noisy_image = (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)
        inputs.append((noisy_image, weights / weights.sum(-1, keepdims=True)))
    descriptions = {"ours": f"{size} px", "usual": "one process per core"}
    for implementation, run in _build_crf_candidates(case, inputs):
        yield implementation, descriptions[implementation], options.measure_throughput(run, len(inputs))


def benchmark_synthetic_grabcut(options: BenchmarkOptions) -> Iterator[Measurement]:
    """The paper's loop takes half a minute per image, so it is timed once."""
    size = options.size or 400
    inputs = []
    for seed in range(options.images or get_cpu_count()):
        image, mask = synthetic.render_scene(np.random.default_rng(seed), ["house"], (size * 3 // 4, size))
        dilated_mask = cv2.dilate(mask, np.ones((15, 15), np.uint8))
        inputs.append((image, dilated_mask, [synthetic.CLASSES.index("house")]))
    run_webseg = functools.partial(_run_grabcut, grabcut.GrabCutSettings(), inputs)
    yield "ours", f"{size} px", options.measure_throughput(run_webseg, len(inputs))
    _, baseline_seconds = time_call(lambda: _run_grabcut(PAPER_GRABCUT_SETTINGS, inputs))
    yield "usual", "100 runs of 5 iterations", len(inputs) / baseline_seconds


def benchmark_real_crf(model: Any, dataset_spec: str, image_count: int) -> list[dict[str, Any]]:
    """Returns one row per case: throughput, pixel agreement and mIoU on the model's probability maps."""
    # Deferred: pydensecrf's worker processes import this module, and need no JAX.
    from webseg_jax.evaluation.metrics import compute_confusion_matrix, compute_iou

    dataset = import_dataset(dataset_spec)
    lookup_table = build_class_lookup_table(dataset.classes, model.classes)
    inputs = []
    ground_truth_masks = []
    for image, maps in model.iterate_probability_maps(
        map(LazyImage, dataset.sample_evenly(image_count).records)
    ):
        inputs.append((image.pixels, maps[0]))
        record = image.record.replace(height=image.shape[0], width=image.shape[1])
        ground_truth_masks.append(lookup_table[dataset.read_mask(record)])

    def compute_miou(masks: list[np.ndarray]) -> float:
        pairs = zip(ground_truth_masks, masks, strict=True)
        confusion_matrix = sum(compute_confusion_matrix(*pair, len(model.classes)) for pair in pairs)
        return 100 * np.nanmean(compute_iou(confusion_matrix))

    unrefined_masks = [_upsample_probabilities(*crf_input).argmax(-1) for crf_input in inputs]
    rows = []
    for case_name, case in CRF_CASES.items():
        # The first of the two passes compiles webseg's solver, or starts pydensecrf's processes.
        (masks, seconds), (baseline_masks, baseline_seconds) = (
            [time_call(run) for _ in range(2)][-1] for _, run in _build_crf_candidates(case, inputs)
        )
        rows.append(
            {
                "case": case_name,
                **_compute_throughputs(len(inputs), seconds, baseline_seconds),
                "agreement %": _compute_agreement(masks, baseline_masks),
                "unrefined agreement %": _compute_agreement(unrefined_masks, baseline_masks),
                "mIoU": compute_miou(masks),
                "baseline mIoU": compute_miou(baseline_masks),
                "unrefined mIoU": compute_miou(unrefined_masks),
            }
        )
    return rows


def benchmark_real_grabcut(model: Any, dataset_spec: str, image_count: int) -> list[dict[str, Any]]:
    """Measures evenly sampled images in which the tagged classes cover 10% to 80% of the predicted mask."""
    records = import_dataset(dataset_spec).sample_evenly(3 * image_count).records
    inputs: list[GrabCutInput] = []
    for image, mask in model.predict_masks(map(LazyImage, records)):
        class_indices = [model.classes.index(tag) for tag in image.record.tags]
        if 0.1 < np.isin(mask, class_indices).mean() < 0.8 and len(inputs) < image_count:
            inputs.append((image.pixels, mask, class_indices))
    masks, seconds = time_call(lambda: _run_grabcut(grabcut.GrabCutSettings(), inputs))
    baseline_masks, baseline_seconds = time_call(lambda: _run_grabcut(PAPER_GRABCUT_SETTINGS, inputs))
    return [
        {
            **_compute_throughputs(len(inputs), seconds, baseline_seconds),
            "agreement %": _compute_agreement(masks, baseline_masks),
            "unrefined agreement %": _compute_agreement([mask for _, mask, _ in inputs], baseline_masks),
        }
    ]


def _build_crf_candidates(case: CrfCase, inputs: list[CrfInput]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yields webseg's function and then pydensecrf's. Both upsample, refine and take the argmax."""
    if case.is_worst_case:
        inputs = [(image, _make_all_classes_plausible(probs)) for image, probs in inputs]
    map_inputs: Callable[..., Any] = map if case.is_worst_case else thread_map
    yield "ours", lambda: list(map_inputs(functools.partial(_run_webseg_crf, case.settings), inputs))
    with multiprocessing.get_context("spawn").Pool(get_cpu_count()) as pool:
        yield "usual", lambda: pool.map(functools.partial(_run_baseline_crf, case.settings), inputs, 1)


def _make_all_classes_plausible(probs: np.ndarray) -> np.ndarray:
    """Averages `probs` [h, w, C] with a random distribution in which every class is somewhere likely."""
    noise = np.random.default_rng(0).dirichlet(np.full(probs.shape[-1], 0.3), probs.shape[:2])
    return ((probs + noise) / 2).astype(np.float32)


def _upsample_probabilities(image: np.ndarray, probs: np.ndarray) -> np.ndarray:
    return cv2.resize(probs, image.shape[1::-1])


def _run_webseg_crf(settings: CrfSettings, crf_input: CrfInput) -> np.ndarray:
    probs = _upsample_probabilities(*crf_input)
    return webseg_jax.dense_crf(crf_input[0], probs, **dataclasses.asdict(settings)).argmax(-1)


def _run_baseline_crf(settings: CrfSettings, crf_input: CrfInput) -> np.ndarray:
    return predict_pydensecrf_mask(crf_input[0], _upsample_probabilities(*crf_input), settings)


def _run_grabcut(settings: grabcut.GrabCutSettings, inputs: list[GrabCutInput]) -> list[np.ndarray]:
    """Returns the refined masks. In a rejected image, all foreground becomes void."""

    def refine_input(grabcut_input: GrabCutInput) -> np.ndarray:
        try:
            # The seed differs between the two settings, so that they sample independent boxes.
            return grabcut.refine_mask(*grabcut_input, settings, seed=settings.runs)
        except grabcut.ImageRejectedError:
            return np.where(grabcut_input[1] > 0, VOID, 0)

    return list(thread_map(refine_input, inputs))


def _compute_throughputs(image_count: int, seconds: float, baseline_seconds: float) -> dict[str, float]:
    return {
        "images": image_count,
        "images/s": image_count / seconds,
        "baseline images/s": image_count / baseline_seconds,
        "ratio": baseline_seconds / seconds,
    }


def _compute_agreement(masks: list[np.ndarray], baseline_masks: list[np.ndarray]) -> float:
    """Returns the percentage of equal pixels, averaged over the images."""
    return 100 * np.mean(
        [np.mean(mask == baseline) for mask, baseline in zip(masks, baseline_masks, strict=True)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("method", choices=["crf", "grabcut"])
    parser.add_argument("model", help="a model or work directory")
    parser.add_argument("data", help="a dataset")
    parser.add_argument("--images", type=int, default=20, help="number of images (default: %(default)s)")
    arguments = parser.parse_args()
    run_benchmark = benchmark_real_crf if arguments.method == "crf" else benchmark_real_grabcut
    rows = run_benchmark(webseg_jax.load(arguments.model), arguments.data, arguments.images)
    print(tabulate(rows, "keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
