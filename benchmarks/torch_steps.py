"""Runs the PyTorch peers of `benchmarks.networks`, as commonly written and at their fastest."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import torch_losses, torch_models
from benchmarks.step_cases import NUM_CLASSES, OLD_CLASS_COUNT, SGD, StepCase
from benchmarks.timing import BenchmarkOptions
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.ops.precision import resolve_compute_dtype

_CUDA_GRAPH_WARMUP_COUNT = 3  # torch.compile records its graphs during the first calls.


@dataclasses.dataclass(frozen=True)
class PeerForm:
    side: str  # "usual" or "tuned"
    description: str
    device: str
    dtype: torch.dtype = torch.float32
    is_compiled: bool = False
    uses_cuda_graphs: bool = False  # As mode="reduce-overhead" does.
    folds_norms: bool = False  # Inductor folds each frozen batch norm into its convolution.

    @property
    def is_tuned(self) -> bool:
        return self.side == "tuned"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.is_compiled:
            return function
        options = {
            "triton.cudagraphs": self.uses_cuda_graphs,
            "efficient_conv_bn_eval_fx_passes": self.folds_norms,
        }
        return torch.compile(function, options=options)


@dataclasses.dataclass(frozen=True)
class QueuedWork:
    """The result of an asynchronous call, with the method that `jax.block_until_ready` calls."""

    device: str

    def block_until_ready(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def list_forms(options: BenchmarkOptions, uses_accelerator: bool) -> list[PeerForm]:
    """Returns the forms of the requested sides. Without CUDA, PyTorch runs on the CPU."""
    device = "cuda" if uses_accelerator and torch.cuda.is_available() else "cpu"
    # Without bfloat16 units, PyTorch emulates that type, and float32 is faster.
    dtype = torch.bfloat16
    if device == "cpu":
        with override_target_platform("cpu"):
            dtype = getattr(torch, resolve_compute_dtype("bfloat16"))
    forms = [
        PeerForm("usual", f"{device}, eager", device),
        PeerForm("tuned", f"{device}, {dtype}, eager", device, dtype),
    ]
    compiled = PeerForm("tuned", f"{device}, {dtype}, compiled", device, dtype, is_compiled=True)
    if options.compile and device == "cuda":
        description = f"{compiled.description}, CUDA graphs"
        compiled = dataclasses.replace(compiled, description=description, uses_cuda_graphs=True)
        description = f"{compiled.description}, folded norms"
        forms += [compiled, dataclasses.replace(compiled, description=description, folds_norms=True)]
    elif options.compile:
        forms.append(compiled)
    return [form for form in forms if form.side in options.sides]


def create_loss_module(case: StepCase, is_tuned: bool) -> torch.nn.Module:
    if case.objective == "wilson":
        return torch_losses.WilsonLoss(case.depth, NUM_CLASSES, case.head.width, OLD_CLASS_COUNT, is_tuned)
    module_class = torch_losses.SecLoss if case.objective == "sec" else torch_losses.SupervisedLoss
    return module_class(case.depth, NUM_CLASSES, case.head.width, case.head.dropout, is_tuned)


def build_step(case: StepCase, batch: dict[str, np.ndarray], form: PeerForm) -> Callable[[], QueuedWork]:
    """Returns a function that runs one training step on `batch`."""
    # WILSON's code trains in float16 on a GPU, and that of the other two papers in float32.
    uses_float16 = form.device == "cuda" and not form.is_tuned and case.objective == "wilson"
    memory_format = torch.channels_last if form.is_tuned else torch.contiguous_format
    module = create_loss_module(case, form.is_tuned).to(form.device, memory_format=memory_format)
    tensors = {key: torch.tensor(value, device=form.device) for key, value in batch.items()}
    optimizer = torch.optim.SGD(
        [parameter for parameter in module.parameters() if parameter.requires_grad],
        lr=SGD.learning_rate,
        momentum=SGD.momentum,
        weight_decay=SGD.weight_decay,
        fused=form.is_tuned,
    )
    scaler = torch.amp.GradScaler(enabled=uses_float16)
    torch.compiler.reset()
    compute_loss = form.compile(module)
    torch.backends.cudnn.benchmark = form.is_tuned
    dtype = torch.float16 if uses_float16 else form.dtype

    def run_step() -> QueuedWork:
        if form.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        with torch.autocast(form.device, dtype, enabled=dtype != torch.float32):
            loss = compute_loss(**tensors)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if not form.is_tuned:
            loss.item()  # The papers' code logs the loss of every step.
        return QueuedWork(form.device)

    for _ in range(_CUDA_GRAPH_WARMUP_COUNT * form.uses_cuda_graphs):
        run_step()
    return run_step


def build_dinov2_functions(images: np.ndarray, form: PeerForm) -> dict[str, Callable[[], Any]]:
    """Returns a function that encodes `images` on the device, and one that includes both transfers."""
    model = torch_models.create_random_dinov2().to(form.device, form.dtype)
    host_images = torch.tensor(images)
    if form.is_tuned and form.device == "cuda":
        host_images = host_images.pin_memory()
    device_images = host_images.to(form.device)

    @form.compile
    def encode_images(pixels: torch.Tensor) -> torch.Tensor:
        return model(torch_models.normalize_images(pixels).to(form.dtype)).last_hidden_state.half()

    @torch.no_grad()
    def encode_on_device() -> QueuedWork:
        encode_images(device_images)
        return QueuedWork(form.device)

    @torch.no_grad()
    def encode_host_to_host() -> QueuedWork:
        features = encode_images(host_images.to(form.device, non_blocking=form.is_tuned))
        features.to("cpu", non_blocking=form.is_tuned)
        return QueuedWork(form.device)

    for _ in range(_CUDA_GRAPH_WARMUP_COUNT * form.uses_cuda_graphs):
        encode_on_device()
    return {"on device": encode_on_device, "host to host": encode_host_to_host}
