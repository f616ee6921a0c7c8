"""Compiles training steps for an absent GPU: python -m benchmarks.compilation CASE ... [--choices JSON]

It prints each step's memory traffic, kernel count and compile time. It needs JAX's CUDA plugin.
"""

import argparse
import json
import os
from typing import Any

from benchmarks.networks import create_step
from benchmarks.step_cases import STEP_CASES
from webseg_jax.engine import lowering
from webseg_jax.engine.gpu_targets import GPU_TARGETS
from webseg_jax.ops.platform import KernelChoices


def compile_step(name: str, gpu: str, choices: KernelChoices, batch_size: int = 0) -> dict[str, Any]:
    case = STEP_CASES[name]
    batch_size = batch_size or case.accelerator_batch_size
    step, variables = create_step(case, batch_size, lowering.make_gpu_mesh(gpu), choices)
    arguments = step.describe_state(variables), case.add_loader_keys(case.create_batch(batch_size))
    start_seconds = _get_cpu_seconds()
    compiled = lowering.compile_for_gpu(step.build_step_function(), arguments, gpu)
    return {
        "case": name,
        "batch_size": batch_size,
        "traffic_gb": compiled.traffic_bytes / 1e9,
        "kernels": compiled.kernel_count,
        "memory_gb": compiled.memory_bytes / 1e9,
        "compile_cpu_s": _get_cpu_seconds() - start_seconds,
    }


def _get_cpu_seconds() -> float:
    """Returns the user and system time of this process and of its children, such as `ptxas`."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=STEP_CASES)
    parser.add_argument("--gpu", choices=GPU_TARGETS, default="h100")
    parser.add_argument("--batch-size", type=int, default=0, help="default: the case's own value")
    parser.add_argument("--choices", type=json.loads, default={}, help='such as {"sliced_max_pool": true}')
    arguments = parser.parse_args()
    choices = KernelChoices(**arguments.choices)
    for name in arguments.cases:
        print(json.dumps(compile_step(name, arguments.gpu, choices, arguments.batch_size)), flush=True)


if __name__ == "__main__":
    main()
