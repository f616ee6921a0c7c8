"""The options and results of the cases of `benchmarks.compare`."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

SIDES = ("ours", "usual", "tuned")  # webseg, the peer as commonly written, and the peer at its fastest.
# (side, description, images per second). Each of webseg's measurements precedes those of its peers.
Measurement = tuple[str, str, float]


@dataclasses.dataclass(frozen=True)
class BenchmarkOptions:
    seconds: float = 8.0  # The duration of each measurement.
    size: int = 0  # For this and the next two fields, 0 selects the case's default.
    batch_size: int = 0
    images: int = 0
    compile: bool = True  # Whether the tuned peer also tries torch.compile.
    sides: tuple[str, ...] = SIDES  # The training steps and DINOv2 skip the other sides.

    def measure_throughput(self, function: Callable[[], Any], image_count: int) -> float:
        """Returns the images per second of `function`: the median of several rounds, after a warm-up."""
        # Deferred: the peers' worker processes import this module, and must not import JAX.
        from webseg_jax.engine.benchmark import measure_median_seconds

        return image_count / measure_median_seconds(function, self.seconds)


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Returns the result of `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time
