"""The flags and the output of `webseg bench --compile-only`."""

import argparse
import json
from typing import Any

from tabulate import tabulate

import webseg_jax
from data_prep.errors import UserError, format_list, require

_DEFAULT_DEVICE_COUNT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hardware that is not attached")
    group.add_argument(
        "--compile-only", action="store_true", help="lower the programs of learn and predict; run nothing"
    )
    group.add_argument("--platform", help="tpu, cuda, rocm or cpu; default: cuda with --gpu, otherwise tpu")
    group.add_argument(
        "--gpu", help="also compile for t4, a100 or h100, and report kernels, memory and memory traffic"
    )
    group.add_argument(
        "--devices", type=int, metavar="N", help=f"without --gpu; default: {_DEFAULT_DEVICE_COUNT}"
    )
    group.add_argument(
        "--slice",
        default="",
        metavar="NAME",
        help="also compile for a TPU slice such as v5e:4x4, with libtpu",
    )


def run_compile_only(config: Any, arguments: argparse.Namespace) -> None:
    """Prints the report. With `--gpu`, raises a UserError if a program does not compile or does not fit."""
    if arguments.gpu:
        require(
            arguments.platform in (None, "cuda") and arguments.devices in (None, 1) and not arguments.slice,
            "--gpu compiles for one CUDA device; remove --platform, --devices and --slice",
        )
        result = webseg_jax.compile_programs(config, arguments.gpu)
    else:
        device_count = _DEFAULT_DEVICE_COUNT if arguments.devices is None else arguments.devices
        result = webseg_jax.lower_steps(config, arguments.platform or "tpu", device_count, arguments.slice)

    if arguments.json:
        print(json.dumps(result))
    else:
        print("{backbone} on {devices} x {device}".format(**result))
        print(tabulate(result["rows"], "keys", floatfmt=".3f"))
        if "inference_programs" in result:
            print(f"also lowered {len(result['inference_programs'])} inference programs")
    if arguments.gpu:
        _check_rows(result)


def _check_rows(result: dict[str, Any]) -> None:
    for row in result["rows"]:
        if "error" in row:
            raise UserError(
                f"{row['program']} of {row['stage']} does not compile for {result['device']}: {row['error']}"
            )
    oversized = [f"{row['program']} of {row['stage']}" for row in result["rows"] if not row["fits"]]
    require(
        not oversized,
        f"every program compiles, but {format_list(oversized, 3)} exceeds the "
        f"{result['memory_limit_gb']:.1f} GB that JAX allocates on {result['device']}; "
        "set engine.remat=True, or increase that stage's train.accumulate",
    )
