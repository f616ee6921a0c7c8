"""Benchmarks of the training loader: python -m benchmarks.loading [cpu-time|STEP ...] [--data DATA]

`cpu-time` is the host CPU time per image, with augmentation on the host and on the device.
STEP compares a training step fed from JPEG files with the same step on a batch that is already on the device.
`python -m benchmarks.compare loader` compares the loader's throughput with PyTorch's DataLoader.
"""

import argparse
import dataclasses
import itertools
import json
import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from etils import epath

from benchmarks.timing import BenchmarkOptions, Measurement
from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset
from data_prep.execution.parallel import get_cpu_count
from data_prep.importers import import_dataset
from webseg_jax.engine import devices
from webseg_jax.engine.input_pipeline import TrainLoader
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head
from webseg_jax.ops.platform import is_cpu_target, override_target_platform
from webseg_jax.settings import BackboneSettings, EngineSettings, HeadSettings, InputSettings, TrainSettings
from webseg_jax.stages import training
from webseg_jax.workflows.synthetic_workload import create_synthetic_dataset

_ZOOM_RANGE = (0.7, 1.3)
_MAX_STEP_COUNT = 10**5
_BATCHES_PER_ROUND = 16  # At least the loader's read-ahead.
_RESNET_50 = BackboneSettings("resnet50", "random", frozen=False)
_SGD = TrainSettings(optimizer="sgd", learning_rate=1e-5, weight_decay=5e-4, decay_every=7000)
STEP_CASES = {
    "deeplab-resnet50": (
        _RESNET_50,
        training.TrainingConfig(
            HeadSettings("largefov", 512, dropout=0.5),
            InputSettings(321, zoom=_ZOOM_RANGE, jitter=0.3),
            _SGD,
            {},
        ),
    ),
    "sec-resnet50": (
        _RESNET_50,
        training.TrainingConfig(
            HeadSettings("largefov", 512, dropout=0.5),
            InputSettings(321),
            dataclasses.replace(_SGD, objective="sec"),
            {},
        ),
    ),
    "wilson-resnet101": (
        BackboneSettings("resnet101", "random", frozen=False, stride=16, norm="sync"),
        training.TrainingConfig(
            HeadSettings("deeplab3", localizer=(256, 3)),
            InputSettings(512, area=(0.5, 2.0)),
            dataclasses.replace(_SGD, objective="wilson", batch_size=24),
            {},
        ),
    ),
}


def create_loader(dataset: Dataset, options: BenchmarkOptions, jitter: float = 0.0) -> TrainLoader:
    """Returns a loader of randomly zoomed and flipped crops with full-resolution masks."""
    backbone = pretrained.load_backbone_weights(BackboneSettings("resnet18", "random", frozen=False))
    return TrainLoader(
        (dataset,),
        InputProvider(backbone),
        InputSettings(options.size or 320, mask_scale=8, zoom=_ZOOM_RANGE, jitter=jitter),
        TrainSettings(batch_size=options.batch_size or 16),
        device_count=1,
        engine=EngineSettings(),
    )


def benchmark_loader(options: BenchmarkOptions) -> Iterator[Measurement]:
    """Yields the images per second of webseg's loader, and of PyTorch's DataLoader with Pillow."""
    from torch.utils.data import DataLoader

    from benchmarks.torch_loading import RandomCropDataset

    size = options.size or 320
    batch_size = options.batch_size or 16

    def measure_throughput(batches: Iterator[Any]) -> float:
        def load_batches() -> None:
            for _ in range(_BATCHES_PER_ROUND):
                next(batches)

        return options.measure_throughput(load_batches, _BATCHES_PER_ROUND * batch_size)

    with tempfile.TemporaryDirectory() as directory:
        dataset = create_synthetic_dataset(epath.Path(directory))
        with create_loader(dataset, options).open_batch_iterator(0, _MAX_STEP_COUNT, dict) as batches:
            throughput = measure_throughput(batches)
        yield "ours", f"{size} px, batch {batch_size}", throughput
        image_paths = [record.image.path for record in dataset.records]
        for peer, description in ("usual", "float32"), ("tuned", "uint8, resizes only the crop"):
            crops = RandomCropDataset(image_paths, size, _ZOOM_RANGE, is_tuned=peer == "tuned")
            data_loader = DataLoader(
                crops, batch_size, num_workers=get_cpu_count(), multiprocessing_context="spawn"
            )
            yield peer, description, measure_throughput(iter(data_loader))


def measure_host_cpu_time(dataset: Dataset, options: BenchmarkOptions) -> Iterator[dict[str, Any]]:
    """Yields the process CPU time per image of each pipeline, without the transfer to the device.

    The first epoch decodes every file. Later epochs take masks, and for a device images too, from memory.
    """
    batch_size = options.batch_size or 16
    epoch_step_count = math.ceil(len(dataset) / batch_size)
    later_step_count = math.ceil((options.images or 1024) / batch_size)

    def measure_milliseconds(loader: TrainLoader, first_step: int, step_count: int) -> float:
        start_time = time.process_time()
        with loader.open_batch_iterator(first_step, first_step + step_count, dict) as batches:
            image_count = sum(len(batch["weight"]) for batch in batches)
        return 1000 * (time.process_time() - start_time) / image_count

    for augmentation, platform in ("host", "cpu"), ("device", "cuda"):
        with override_target_platform(platform):  # The target selects the pipeline.
            loader = create_loader(dataset, options, jitter=0.3)
        yield {
            "case": "cpu-time",
            "augmentation": augmentation,
            "first_epoch_ms_per_image": measure_milliseconds(loader, 0, epoch_step_count),
            "ms_per_image": measure_milliseconds(loader, epoch_step_count, later_step_count),
        }


def measure_end_to_end(case: str, dataset: Dataset, options: BenchmarkOptions) -> dict[str, Any]:
    """Returns a step's images per second with its loader, and with one batch that stays on the devices."""
    backbone_settings, config = STEP_CASES[case]
    config = dataclasses.replace(
        config,
        input=dataclasses.replace(config.input, size=options.size or config.input.size),
        train=dataclasses.replace(config.train, batch_size=options.batch_size or config.train.batch_size),
    )
    initial_model: training.InitialModel = pretrained.load_backbone_weights(backbone_settings)
    if config.train.objective == "wilson":  # It extends a model from tags alone.
        old_classes = dataset.classes[:-5]
        network = SegmentationNetwork(backbone_settings, config.head, len(old_classes))
        head_variables = initialize_head(network, config.input.size, 0)
        initial_model = training.build_segmenter(old_classes, initial_model, config, head_variables)
        dataset = Dataset(dataset.classes, tuple(record.replace(mask=None) for record in dataset.records))
    step, variables, loader = training.build_training_components(
        (dataset,), initial_model, config, EngineSettings()
    )
    state = step.create_replicated_state(variables)
    dispatches_per_round = 1 if is_cpu_target() else 2 * _BATCHES_PER_ROUND

    def measure_throughput(batches: Iterator[Any]) -> float:
        def run_round() -> Any:
            nonlocal state
            for batch in itertools.islice(batches, dispatches_per_round):
                state, metrics = step(state, batch)
            return metrics

        image_count = dispatches_per_round * loader.steps_per_dispatch * config.train.batch_size
        return options.measure_throughput(run_round, image_count)

    with loader.open_batch_iterator(0, _MAX_STEP_COUNT, step.shard_batch) as batches:
        device_throughput = measure_throughput(itertools.repeat(next(batches)))
        end_to_end_throughput = measure_throughput(batches)
    return {
        "case": case,
        "shape": f"{config.input.size} px, batch {config.train.batch_size}",
        "device_images_per_s": device_throughput,
        "end_to_end_images_per_s": end_to_end_throughput,
        "ratio": end_to_end_throughput / device_throughput,
    }


def load_dataset(data: str | None, directory: epath.Path) -> Dataset:
    """Prepares the masked dataset `data` in `directory`, or generates one if `data` is None."""
    if data is None:
        return create_synthetic_dataset(directory)
    dataset = validation.add_content_digests(import_dataset(data), keep_masks=True)
    return validation.validate_dataset(directory, dataset, classes=dataset.classes, keep_masks=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=["cpu-time", *STEP_CASES])
    parser.add_argument("--data", help="a dataset with masks; default: generated 500 x 375 JPEG files")
    parser.add_argument("--seconds", type=float, default=8.0, help="duration of each step measurement")
    for flag in ("--size", "--batch-size", "--images"):
        parser.add_argument(flag, type=int, default=0, help="default: the case's own value")
    arguments = parser.parse_args()
    options = BenchmarkOptions(
        seconds=arguments.seconds,
        size=arguments.size,
        batch_size=arguments.batch_size,
        images=arguments.images,
    )
    devices.initialize_runtime()
    with tempfile.TemporaryDirectory() as directory:
        dataset = load_dataset(arguments.data, epath.Path(directory))
        for case in arguments.cases:
            if case == "cpu-time":
                print(*map(json.dumps, measure_host_cpu_time(dataset, options)), sep="\n", flush=True)
            else:
                print(json.dumps(measure_end_to_end(case, dataset, options)), flush=True)


if __name__ == "__main__":
    main()
