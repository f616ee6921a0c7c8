"""Lists the kernels of an optimized HLO module, with the memory traffic of each."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

# These instructions only name or reinterpret a buffer.
_NO_KERNEL_OPCODES = frozenset(
    "parameter constant tuple get-tuple-element bitcast after-all partition-id replica-id".split()
)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a compiled program."""

    name: str
    result_shape: str
    traffic_bytes: int  # The size of the operands that it reads and of its results, for one launch.
    launch_count: int  # The product of the trip counts of the enclosing loops.
    in_dynamic_loop: bool  # An enclosing loop has a data-dependent trip count, which is counted as 1.


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Returns the kernels that one call launches. Of a conditional, only the largest branch is counted."""
    computations = _COMPUTATION.findall(hlo_text)
    bodies = {name: body for _, name, body in computations}

    def iterate_kernels(computation: str, launch_count: int, in_dynamic_loop: bool) -> Iterator[Kernel]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        sizes = {name: count_shape_bytes(shape) for name, shape, *_ in instructions}
        for name, shape, opcode, operands, attributes in instructions:
            callees = [callee for callee in _NAME.findall(attributes) if callee in bodies]
            if opcode == "while":
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                iterations = int(trip_count[1]) if trip_count else 1
                body = re.findall(r"body=%([\w.-]+)", attributes)[0]
                yield from iterate_kernels(body, launch_count * iterations, in_dynamic_loop or not trip_count)
            elif opcode in ("call", "conditional"):
                branches = (
                    list(iterate_kernels(callee, launch_count, in_dynamic_loop)) for callee in callees
                )
                yield from max(branches, key=sum_traffic_bytes)
            elif opcode not in _NO_KERNEL_OPCODES and not opcode.endswith("-done"):
                operand_bytes = (
                    _count_fusion_read_bytes(bodies[callees[0]])
                    if opcode == "fusion"
                    else sum(sizes[operand] for operand in _NAME.findall(operands))
                )
                yield Kernel(name, shape, sizes[name] + operand_bytes, launch_count, in_dynamic_loop)

    entry = next(name for is_entry, name, _ in computations if is_entry)
    return list(iterate_kernels(entry, 1, False))


def _count_fusion_read_bytes(body: str) -> int:
    """Returns the size of a fusion's operands. Of one that is only indexed, the selected part counts."""
    instructions = _INSTRUCTION.findall(body)
    consumers = collections.defaultdict(list)
    for name, shape, opcode, operands, _ in instructions:
        for position, operand in enumerate(_NAME.findall(operands)):
            consumers[operand].append((name, shape, opcode, position))

    def count_read_bytes(name: str, size: int) -> int:
        total = 0
        for consumer, shape, opcode, position in consumers[name]:
            if opcode == "bitcast":
                total += count_read_bytes(consumer, size)
            elif opcode in ("gather", "dynamic-slice") and position == 0:
                total += count_shape_bytes(shape)
            else:
                return size
        return min(total, size) if total else size

    return sum(
        count_read_bytes(name, count_shape_bytes(shape))
        for name, shape, opcode, *_ in instructions
        if opcode == "parameter"
    )


def sum_traffic_bytes(kernels: list[Kernel]) -> int:
    return sum(kernel.traffic_bytes * kernel.launch_count for kernel in kernels)


def count_shape_bytes(shape: str) -> int:
    """Returns the size of an HLO array or tuple shape, such as `(bf16[2,3]{1,0}, s32[])`."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", dimensions))) * int(bits or 8) // 8
        for bits, dimensions in _ARRAY_SHAPE.findall(shape)
    )
