"""Times webseg and its peers in turn: python -m benchmarks.compare [CASE ...] [--json]

It needs no network and no dataset. With --side, it runs only that side, and prints each measurement as one
line of JSON as soon as it is complete.
"""

import argparse
import dataclasses
import json
import os
import pkgutil
from collections.abc import Iterable
from typing import Any

from etils import epath
from tabulate import tabulate

from benchmarks.timing import SIDES, BenchmarkOptions, Measurement
from data_prep.storage import files, templates

_STEP_CASES = ("deeplab-resnet50", "sec-resnet50", "wilson-resnet101")
_CRF_CASES = ("sec", "final", "all-classes")
# Each case's generator of measurements, and its arguments before the `BenchmarkOptions`.
CASES = {
    **{name: ("networks:benchmark_step", name) for name in _STEP_CASES},
    "dinov2-small": ("networks:benchmark_dinov2",),
    **{f"crf-{name}": ("refinement:benchmark_synthetic_crf", name) for name in _CRF_CASES},
    "grabcut": ("refinement:benchmark_synthetic_grabcut",),
    "loader": ("loading:benchmark_loader",),
    "predict": ("prediction:benchmark_predict",),
}


def run_case(case: str, options: BenchmarkOptions) -> Iterable[Measurement]:
    from webseg_jax.engine import devices

    devices.initialize_runtime()  # Its malloc settings benefit the peers too.
    function_name, *arguments = CASES[case]
    return pkgutil.resolve_name(f"benchmarks.{function_name}")(*arguments, options)


def compute_ratios(measurements: Iterable[Measurement]) -> list[dict[str, Any]]:
    """Returns a row for each of webseg's measurements and each peer, with that peer's fastest form."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for side, description, throughput in measurements:
        if side == "ours":
            shape = description
            webseg_throughput = throughput
        elif throughput > rows.get((shape, side), {}).get("theirs", 0):
            rows[shape, side] = {
                "peer": side,
                "ours": webseg_throughput,
                "theirs": throughput,
                "ratio": webseg_throughput / throughput,
                "shape": shape,
                "form": description,
            }
    return list(rows.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--seconds", type=float, default=8.0, help="duration of each measurement")
    for flag in ("--size", "--batch-size", "--images"):
        parser.add_argument(flag, type=int, default=0, help="default: the case's own value")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="do not try torch.compile")
    parser.add_argument("--side", dest="sides", nargs="+", choices=SIDES, help="run only these sides")
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--plot", nargs="+", metavar="JSON", help="plot saved results in docs/performance.svg"
    )
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown_cases.pop()}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.plot:
        rows = [row for path in arguments.plot for row in files.read_json(epath.Path(path))]
        templates.render_template(epath.Path("docs/performance.svg"), __package__, rows=rows)
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs GPU memory too.
    import jax

    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(BenchmarkOptions)}
    options = BenchmarkOptions(**values | {"sides": tuple(arguments.sides or SIDES)})
    rows = []
    for case in arguments.cases or CASES:
        if arguments.sides:
            for side, description, throughput in run_case(case, options):
                if side in options.sides:
                    row = {"case": case, "side": side, "form": description, "images_per_s": throughput}
                    print(json.dumps(row), flush=True)
        else:
            ratios = compute_ratios(run_case(case, options))
            rows += [{"case": case, **row, "device": jax.devices()[0].device_kind} for row in ratios]
    if rows:
        print(json.dumps(rows) if arguments.json else tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
