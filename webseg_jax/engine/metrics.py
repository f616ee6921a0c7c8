"""Collects training metrics from the devices, and writes them as JSON Lines and TensorBoard events."""

import contextlib
import math
import time
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from data_prep.errors import require
from data_prep.execution import process_group
from data_prep.storage import files
from webseg_jax.engine import devices, tensorboard_events
from webseg_jax.settings import TrainSettings

FILE = "metrics.jsonl"
_FLUSH_INTERVAL_SECONDS = 10
_FINITE_METRICS = ("loss", "grad_norm")  # Checked at every step.


class MetricWriter:
    """Writes on the main process only. Each flush rewrites the files, as an object store cannot append."""

    def __init__(self, stage_directory: epath.Path, first_step: int) -> None:
        """Discards the metrics that an earlier attempt wrote after `first_step`."""
        self._jsonl_path = stage_directory / FILE
        self._event_path = stage_directory / "tensorboard" / tensorboard_events.make_file_name()
        self._is_main_process = process_group.get_process_group().process_index == 0
        earlier_rows = files.read_jsonl(self._jsonl_path) if first_step and self._jsonl_path.exists() else []
        self._rows = [row for row in earlier_rows if row["step"] <= first_step]
        self._events = [tensorboard_events.encode_header(first_step + 1)]
        self.flush()

    def write(self, step: int, values: dict[str, float]) -> None:
        self._rows.append({"step": step, **values})
        self._events.append(tensorboard_events.encode_scalars(step, values))
        if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._is_main_process:
            files.write_jsonl(self._jsonl_path, self._rows)
            files.write_bytes(self._event_path, b"".join(self._events))
        self._flush_time = time.monotonic()

    def close(self) -> None:
        self.flush()


class StepMonitor:
    """Checks that every step's loss is finite, and writes the metrics of the logging steps.

    Reading a metric waits for the device. So metrics are read only after a logging step, once the next
    dispatch has been queued. On the CPU pipeline, where a step takes seconds, they are read after every
    step, which keeps the progress bar and the response to a signal current.
    """

    def __init__(
        self, writer: MetricWriter, settings: TrainSettings, log_every: int, first_step: int, stage_name: str
    ) -> None:
        self._writer = writer
        self._settings = settings
        self._log_every = log_every
        self._stage_name = stage_name
        self._reads_every_step = not devices.uses_accelerator_pipeline()
        self._pending: list[tuple[range, dict[str, jax.Array]]] = []
        self._interval_start_step = first_step
        self._interval_start_time = time.perf_counter()
        self._data_wait_seconds = 0.0

    @contextlib.contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        """Adds the duration of the block to the `data_wait` metric."""
        start_time = time.perf_counter()
        yield
        self._data_wait_seconds += time.perf_counter() - start_time

    def add_metrics(self, steps: range, metrics: dict[str, jax.Array]) -> None:
        """Queues the metrics of a dispatch. `steps` counts from 1."""
        if self._pending and (self._reads_every_step or self._has_logging_step(self._pending[-1][0])):
            self.process_pending_metrics()
        names = metrics if self._has_logging_step(steps) else _FINITE_METRICS
        self._pending.append((steps, {name: metrics[name] for name in names}))

    def process_pending_metrics(self) -> None:
        """Waits for the queued metrics and writes them. Raises a UserError for a non-finite loss."""
        pending, self._pending = self._pending, []
        all_metrics = jax.device_get([metrics for _, metrics in pending])
        for (steps, _), metrics in zip(pending, all_metrics, strict=True):
            columns = {name: np.ravel(values).tolist() for name, values in metrics.items()}
            throughput = self._end_interval(steps[-1]) if self._has_logging_step(steps) else {}
            for offset, step in enumerate(steps):
                require(
                    all(math.isfinite(columns[name][offset]) for name in _FINITE_METRICS),
                    f"{self._stage_name}: the loss or its gradient is not finite at step {step}; earlier "
                    "checkpoints are kept. Lower train.learning_rate",
                )
                if self._is_logging_step(step):
                    values = {name: column[offset] for name, column in columns.items()}
                    self._writer.write(step, values | throughput)

    def _is_logging_step(self, step: int) -> bool:
        return step % self._log_every == 0 or step in (1, self._settings.steps)

    def _has_logging_step(self, steps: range) -> bool:
        return any(map(self._is_logging_step, steps))

    def _end_interval(self, step: int) -> dict[str, float]:
        """Returns the throughput since the previous call, and starts a new interval at `step`."""
        end_time = time.perf_counter()
        seconds = end_time - self._interval_start_time
        throughput = {
            "images_per_second": (step - self._interval_start_step) * self._settings.batch_size / seconds,
            "data_wait": self._data_wait_seconds / seconds,
        }
        self._interval_start_step = step
        self._interval_start_time = end_time
        self._data_wait_seconds = 0.0
        return throughput
