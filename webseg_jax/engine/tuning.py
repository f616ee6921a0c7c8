"""Selects the fastest kernel choices for a workload on this device, and stores them in the cache."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.storage import files
from webseg_jax.ops.platform import KernelChoices, get_target
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.settings import BackboneSettings

FEATURES_WORKLOAD = "features"  # The forward pass of a frozen backbone. Other workloads are objective names.

_FORMAT_VERSION = 1
_CACHE_NAME = "tuning"
_MIN_SPEEDUP = 1.02  # A smaller difference is within the measurement noise.
_RELATIVE_TOLERANCES = {"float32": 2e-3, "bfloat16": 3e-2}  # Accelerators multiply float32 as TF32.
_ACCELERATOR_ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "dilated_conv": ("space_to_batch", "matmul"),
    "sliced_max_pool": (True,),
    "space_to_depth": (True,),
    "pointwise_conv": ("matmul",),
}
_ALTERNATIVES_BY_PLATFORM: dict[str, dict[str, tuple[Any, ...]]] = {
    "cpu": {"winograd": (False,), "dilated_conv": ("convolution",)},
    "cuda": _ACCELERATOR_ALTERNATIVES
    | {"attention": ("xla", "cudnn"), "triton_gemm": (True,), "command_buffers": (False,)},
}

Alternative = tuple[str, Any]  # A field of `KernelChoices`, and a value for it.


class Trial(NamedTuple):
    """A workload that is traced with one set of choices, and compiled on first use."""

    program_digest: str  # Equal for choices that give the same program and compiler options.
    compute_check_values: Callable[[], list[np.ndarray]]  # Results that must not depend on the choices.
    measure_throughput: Callable[[], float]  # In images per second.


def list_alternatives() -> list[Alternative]:
    """Returns the non-default kernel choices of the target, in the order in which they are tried."""
    alternatives = _ALTERNATIVES_BY_PLATFORM.get(get_target().platform, _ACCELERATOR_ALTERNATIVES)
    return [(name, value) for name, values in alternatives.items() for value in values]


def search_kernel_choices(
    build_trial: Callable[[KernelChoices], Trial], alternatives: Iterable[Alternative], dtype: str
) -> tuple[KernelChoices, list[dict[str, Any]]]:
    """Starts from the defaults, and keeps each alternative that is faster and gives the same results.

    Returns:
        The best choices, and a row for the defaults and for each alternative that changes the program.
    """
    best_choices = KernelChoices()
    best_trial = build_trial(best_choices)
    expected_values = best_trial.compute_check_values()
    best_throughput = best_trial.measure_throughput()
    rows = [{"change": "none", "images_per_s": best_throughput, "outcome": "default"}]
    visited_digests = {best_trial.program_digest}
    for name, value in alternatives:
        choices = dataclasses.replace(best_choices, **{name: value})
        row: dict[str, Any] = {"change": f"{name}={value}"}
        try:
            trial = build_trial(choices)
            if trial.program_digest in visited_digests:
                continue
            visited_digests.add(trial.program_digest)
            logger.info(f"timing {row['change']}")
            values = trial.compute_check_values()
            row["images_per_s"] = throughput = trial.measure_throughput()
        except (RuntimeError, NotImplementedError) as error:  # The device or its libraries lack this kernel.
            rows.append(row | {"outcome": f"failed: {str(error).partition(chr(10))[0][:100]}"})
            continue
        if not _are_close(values, expected_values, _RELATIVE_TOLERANCES[resolve_compute_dtype(dtype)]):
            row["outcome"] = "different result"
        # The previous best is timed again, so that a drift in the machine's speed selects nothing.
        elif _is_faster(throughput, best_throughput) and _is_faster(
            throughput, best_trial.measure_throughput()
        ):
            row["outcome"] = "selected"
            best_choices = choices
            best_trial = trial
            best_throughput = throughput
        else:
            row["outcome"] = "not faster"
        rows.append(row)
    return best_choices, rows


def save_tuned_choices(backbone: BackboneSettings, workload: str, choices: KernelChoices) -> epath.Path:
    """Stores `choices` for this device kind and JAX version. Returns the file's path."""
    key = _build_key(backbone, workload)
    path = epath.Path(files.get_cache_directory(_CACHE_NAME)) / f"{files.hash_json(key)}.json"
    files.write_json(path, {"format": _FORMAT_VERSION, **key, "choices": get_changed_choices(choices)})
    return path


def load_tuned_choices(backbone: BackboneSettings, workload: str) -> KernelChoices:
    """Returns and logs the choices that `bench --tune` stored on this host, or else the defaults."""
    directory = files.get_optional_cache_directory(_CACHE_NAME)
    file_name = f"{files.hash_json(_build_key(backbone, workload))}.json"
    if directory is None or not (path := epath.Path(directory) / file_name).exists():
        return KernelChoices()
    try:
        stored = files.read_json(path)
        files.check_format_version(stored, _FORMAT_VERSION, path)
        choices = KernelChoices(**stored["choices"])
    except (UserError, KeyError, TypeError) as error:
        logger.warning(
            f"ignoring the tuned kernel choices in {path} ({error}); run `webseg bench --tune` again"
        )
        return KernelChoices()
    logger.info(f"tuned kernel choices for {workload}: {get_changed_choices(choices) or 'the defaults'}")
    return choices


def load_shared_choices(backbone: BackboneSettings, workload: str) -> KernelChoices:
    """Returns the main process's tuned choices. All processes call it, as they must compile one program."""
    changed_choices = get_changed_choices(load_tuned_choices(backbone, workload))
    return KernelChoices(**process_group.get_process_group().all_gather(changed_choices)[0])


def get_changed_choices(choices: KernelChoices) -> dict[str, Any]:
    defaults = dataclasses.asdict(KernelChoices())
    return {name: value for name, value in dataclasses.asdict(choices).items() if value != defaults[name]}


def _build_key(backbone: BackboneSettings, workload: str) -> dict[str, Any]:
    return {
        "device": jax.local_devices()[0].device_kind,
        "target": dataclasses.asdict(get_target()),  # Differs from the device's under cross-compilation.
        "jax": jax.__version__,
        "backbone": dataclasses.asdict(
            dataclasses.replace(backbone, weights="", dtype=resolve_compute_dtype(backbone.dtype))
        ),
        "workload": workload,
    }


def _is_faster(throughput: float, baseline_throughput: float) -> bool:
    # All processes must take the same branch, so each compares the main process's measurements.
    return process_group.get_process_group().all_gather(throughput > _MIN_SPEEDUP * baseline_throughput)[0]


def _are_close(values: list[np.ndarray], expected_values: list[np.ndarray], tolerance: float) -> bool:
    return all(
        np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
        for actual, expected in zip(values, expected_values, strict=True)
    )
