"""Checks and times webseg on a GPU: python -m benchmarks.gpu_check [job|steps] [--out FILE] [--only CASE ...]

`job` covers `learn` and `predict`, and `steps` the three training steps. A suite needs no network and no
dataset, and ends within 9 minutes. Each case runs in its own process with a timeout, and each result is
appended to a JSON Lines file as soon as it is printed. Without a GPU, the cases run at small sizes.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, NamedTuple

_SUITE_TIMEOUT_SECONDS = 530
_ERROR_LENGTH = 1500
_STEP_NAMES = ("deeplab-resnet50", "sec-resnet50", "wilson-resnet101")
_GPU_FLAGS = ["--seconds", "1.5"]
_CPU_FLAGS = ["--seconds", "0.1", "--size", "64", "--batch-size", "2"]


class Case(NamedTuple):
    name: str
    timeout_seconds: int
    arguments: list[str]  # After `python -m`. The process prints each result as one line of JSON.


def list_job_cases(workload: str, has_gpu: bool) -> list[Case]:
    size_flags = [] if has_gpu else ["--small"]
    peer_image_count = "18" if has_gpu else "2"

    def create_job_case(name: str, timeout_seconds: int) -> Case:
        return Case(name, timeout_seconds, ["benchmarks.main_job", name, workload, *size_flags])

    return [
        create_job_case("prepare", 90),
        create_job_case("predict", 150),
        create_job_case("check-masks", 90),
        create_job_case("learn", 210),
        create_job_case("steady-state", 120),
        create_comparison_case("dinov2-small", "ours", 60, has_gpu),
        Case(
            "plain-predict",
            90,
            ["benchmarks.plain_predict", workload, f"{workload}/pytorch", peer_image_count],
        ),
        create_comparison_case("dinov2-small", "tuned", 120, has_gpu),
    ]


def list_step_cases(_: str, has_gpu: bool) -> list[Case]:
    """The end-to-end case also measures the device alone, so it is webseg's side of each comparison."""
    size_flags = _GPU_FLAGS if has_gpu else _CPU_FLAGS
    return [
        *(Case(f"{name}-ours", 150, ["benchmarks.loading", name, *size_flags]) for name in _STEP_NAMES),
        *(create_comparison_case(name, "usual", 45, has_gpu) for name in _STEP_NAMES),
        *(create_comparison_case(name, "tuned", 90, has_gpu) for name in _STEP_NAMES),
    ]


def create_comparison_case(name: str, side: str, timeout_seconds: int, has_gpu: bool) -> Case:
    flags = _GPU_FLAGS if has_gpu else [*_CPU_FLAGS, "--no-compile"]
    return Case(f"{name}-{side}", timeout_seconds, ["benchmarks.compare", name, "--side", side, *flags])


def run_case(case: Case, timeout_seconds: float, output_path: str) -> bool:
    """Runs `case`, appends its results or its error to `output_path`, and returns whether it succeeded."""
    start_time = time.monotonic()

    def append_result(result: dict[str, Any]) -> None:
        line = json.dumps(
            {**result, "case": case.name, "elapsed_seconds": round(time.monotonic() - start_time, 1)}
        )
        print(line, flush=True)
        with open(output_path, "a") as file:
            print(line, file=file)

    if timeout_seconds <= 0:
        append_result({"error": "not started: the suite's timeout has expired"})
        return False
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", *case.arguments]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
        )

        def kill_process_group() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(timeout_seconds, kill_process_group)
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith(("{", "[{")):
                    results = json.loads(line)
                    for result in results if isinstance(results, list) else [results]:
                        append_result(result)
            exit_status = process.wait()
        finally:
            timer.cancel()
            kill_process_group()
        if exit_status:
            log.seek(0)
            cause = (
                "timeout"
                if time.monotonic() - start_time >= timeout_seconds
                else f"exit status {exit_status}"
            )
            append_result({"error": cause, "log": log.read()[-_ERROR_LENGTH:]})
    return exit_status == 0


SUITES = {"job": list_job_cases, "steps": list_step_cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="job", choices=SUITES)
    parser.add_argument("--out", default="gpu-check.jsonl", metavar="FILE")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="CASE", help="run the cases with these prefixes"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + _SUITE_TIMEOUT_SECONDS
    has_gpu = shutil.which("nvidia-smi") is not None and os.environ.get("JAX_PLATFORMS") != "cpu"
    os.environ |= {"HF_HUB_OFFLINE": "1", "WEBSEG_ACCELERATOR_PIPELINE": "1"}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WEBSEG_CACHE"] = f"{directory}/cache"
        cases = SUITES[arguments.suite](f"{directory}/workload", has_gpu)
        successes = [
            run_case(case, min(case.timeout_seconds, deadline - time.monotonic()), arguments.out)
            for case in cases
            if case.name.startswith(tuple(arguments.only or [""]))
        ]
    sys.exit(0 if all(successes) else 1)


if __name__ == "__main__":
    main()
