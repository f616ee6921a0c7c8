"""`webseg bench`: times, tunes or cross-compiles the programs of a config."""

import argparse
import json
from typing import Any

from tabulate import tabulate

import webseg_jax
from data_prep.errors import require
from webseg_jax.cli import compile_only
from webseg_jax.cli.arguments import (
    Subparsers,
    add_command_parser,
    add_config_argument,
    add_distributed_arguments,
    add_json_argument,
    parse_int_list,
    parse_string_list,
)


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command_parser(
        subparsers,
        "bench",
        summary="time a config's training steps and prediction on synthetic data",
        example="--config supervised:resnet50",
    )
    add_config_argument(parser)
    parser.add_argument("--seconds", type=float, default=5.0, help="duration of each measurement; default: 5")
    parser.add_argument(
        "--batch-sizes", type=parse_int_list, default=(), metavar="N,N", help="default: each stage's own"
    )
    parser.add_argument(
        "--parallel", type=parse_string_list, default=(), metavar="KIND", help="default: shard_map,pmap"
    )
    parser.add_argument("--trace", metavar="DIR", help="write a profile of each step, for TensorBoard")
    parser.add_argument("--compare", nargs=2, metavar=("A.json", "B.json"), help="compare two results")
    parser.add_argument(
        "--tune", action="store_true", help="time each kernel choice, and store the fastest for training"
    )
    compile_only.add_arguments(parser)
    add_json_argument(parser)
    add_distributed_arguments(parser)
    parser.set_defaults(handler=run_bench_command)


def run_bench_command(arguments: argparse.Namespace) -> None:
    require(
        sum(map(bool, (arguments.compare, arguments.tune, arguments.compile_only))) <= 1,
        "--compare, --tune and --compile-only exclude each other; pass one of them",
    )
    if arguments.compare:
        comparison = webseg_jax.compare_benches(*arguments.compare)
        print(json.dumps(comparison) if arguments.json else tabulate(comparison, "keys", floatfmt=".2f"))
        return
    config = webseg_jax.load_config(arguments.config, arguments.overrides)
    if arguments.compile_only:
        compile_only.run_compile_only(config, arguments)
        return
    if arguments.tune:
        require(
            not (arguments.batch_sizes or arguments.parallel or arguments.trace),
            "--tune takes no --batch-sizes, --parallel or --trace; "
            "use --config.batch_size and --config.engine.parallel",
        )
        result = webseg_jax.tune(config, seconds=arguments.seconds)
    else:
        result = webseg_jax.bench(
            config,
            seconds=arguments.seconds,
            batch_sizes=arguments.batch_sizes,
            parallel=arguments.parallel,
            trace=arguments.trace,
        )
    format_result = _format_tuning_result if arguments.tune else _format_bench_result
    print(json.dumps(result) if arguments.json else format_result(result))


def _format_tuning_result(result: dict[str, Any]) -> str:
    return "\n\n".join(
        f"{workload['workload']} on {workload['backbone']}, {result['device']}\n"
        f"{tabulate(workload['rows'], 'keys', floatfmt='.4g')}\n"
        f"stored {workload['choices'] or 'the defaults'} in {workload['path']}"
        for workload in result["workloads"]
    )


def _format_bench_result(result: dict[str, Any]) -> str:
    title = "{backbone} in {dtype} on {devices} x {device}, matrix rate {matrix_tflops:.2f} TFLOP/s"
    rows = result["rows"]
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    table = [
        [key, *(_format_cell(row.get(key, "")) for row in rows)]
        for key in keys
        if key not in ("stage", "shapes")
    ]
    headers = ["", *(row["stage"] for row in rows)]
    return f"{title.format(**result)}\n{tabulate(table, headers, disable_numparse=True)}"


def _format_cell(value: object) -> object:
    if isinstance(value, dict):
        return "\n".join(f"{name}={choice}" for name, choice in value.items()) or "default"
    return f"{value:.4g}" if isinstance(value, float) else value
