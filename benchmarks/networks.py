"""Times the three training steps and DINOv2's forward pass, in webseg and in PyTorch.

PyTorch is imported, and a JAX backend initialized, only if a requested side needs it.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.step_cases import NUM_CLASSES, OLD_CLASS_COUNT, SGD, STEP_CASES, StepCase
from benchmarks.timing import BenchmarkOptions, Measurement
from webseg_jax.engine import devices, tuning
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.engine.train_step import TrainStep
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, Variables, initialize_head, merge_variables
from webseg_jax.objectives import bind_objective
from webseg_jax.objectives.wilson import TEACHER_KEY
from webseg_jax.ops.platform import KernelChoices, is_cpu_target
from webseg_jax.settings import BackboneSettings


def create_step(
    case: StepCase, batch_size: int, mesh: Mesh, choices: KernelChoices
) -> tuple[TrainStep, Variables]:
    """Returns webseg's training step for `case`, and random initial variables."""
    network = SegmentationNetwork(case.backbone, case.head, NUM_CLASSES)
    backbone_variables = pretrained.load_backbone_weights(case.backbone).variables
    variables = merge_variables(backbone_variables, initialize_head(network, case.size, 0))
    if case.objective == "wilson":
        teacher = SegmentationNetwork(
            case.backbone, dataclasses.replace(case.head, localizer=()), OLD_CLASS_COUNT
        )
        variables["stats"][TEACHER_KEY] = merge_variables(
            backbone_variables, initialize_head(teacher, case.size, 1)
        )
    objective = bind_objective(case.objective, network, old_class_count=OLD_CLASS_COUNT)
    settings = dataclasses.replace(SGD, batch_size=batch_size)
    return TrainStep(objective, settings, mesh, kernel_choices=choices), variables


def benchmark_step(name: str, options: BenchmarkOptions) -> Iterator[Measurement]:
    """Times forward, backward and SGD with momentum, on one device that already holds the batch."""
    case = dataclasses.replace(STEP_CASES[name], size=options.size or STEP_CASES[name].size)
    uses_accelerator = _uses_accelerator(options)
    batch_size = options.batch_size or (
        case.accelerator_batch_size if uses_accelerator else case.cpu_batch_size
    )
    batch = case.create_batch(batch_size)
    if "ours" in options.sides:
        yield "ours", f"{case.size} px, batch {batch_size}", _measure_webseg_step(case, batch, options)
    if options.sides != ("ours",):
        from benchmarks import torch_steps

        for form in torch_steps.list_forms(options, uses_accelerator):
            run_step = torch_steps.build_step(case, batch, form)
            yield form.side, form.description, options.measure_throughput(run_step, batch_size)


def benchmark_dinov2(options: BenchmarkOptions) -> Iterator[Measurement]:
    """Times DINOv2-small with registers, from uint8 images to float16 features: on the device, then host."""
    uses_accelerator = _uses_accelerator(options)
    size = options.size or 336
    batch_size = options.batch_size or (64 if uses_accelerator else 8)
    images = np.random.default_rng(0).integers(256, size=(batch_size, size, size, 3), dtype=np.uint8)
    peers = []
    if options.sides != ("ours",):
        from benchmarks import torch_steps

        forms = [form for form in torch_steps.list_forms(options, uses_accelerator) if not form.folds_norms]
        peers = [(form, torch_steps.build_dinov2_functions(images, form)) for form in forms]
    functions = _build_webseg_dinov2_functions(images) if "ours" in options.sides else {}
    for scope in ("on device", "host to host"):
        if functions:
            throughput = options.measure_throughput(functions[scope], batch_size)
            yield "ours", f"{size} px, batch {batch_size}, {scope}", throughput
        for form, peer_functions in peers:
            throughput = options.measure_throughput(peer_functions[scope], batch_size)
            yield form.side, f"{form.description}, {scope}", throughput


def _uses_accelerator(options: BenchmarkOptions) -> bool:
    if "ours" in options.sides:
        return not is_cpu_target()
    import torch

    return torch.cuda.is_available()


def _measure_webseg_step(case: StepCase, batch: dict[str, np.ndarray], options: BenchmarkOptions) -> float:
    batch_size = len(batch["image"])
    choices = tuning.load_tuned_choices(case.backbone, case.objective)
    step, variables = create_step(case, batch_size, devices.make_mesh(jax.devices()[:1]), choices)
    state = step.create_replicated_state(variables)
    device_batch = step.shard_batch(case.add_loader_keys(batch))

    def run_step() -> Any:
        nonlocal state
        state, metrics = step(state, device_batch)
        return metrics, state["step"]

    return options.measure_throughput(run_step, batch_size)


def _build_webseg_dinov2_functions(images: np.ndarray) -> dict[str, Any]:
    encoder = InputProvider(pretrained.load_backbone_weights(BackboneSettings(weights="random"))).encoder
    device = devices.get_inference_devices()[0]
    batch_size = len(images) if devices.uses_accelerator_pipeline() else 0
    return {
        "on device": functools.partial(encoder.device_function, device, jax.device_put(images, device)),
        "host to host": lambda: list(encoder(((None, [image]) for image in images), batch_size)),
    }
