import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.storage import files
from webseg_jax.engine.metrics import FILE, MetricWriter, StepMonitor
from webseg_jax.settings import TrainSettings


class RecordingArray:
    """A device array whose transfer to the host appends its step to `read_steps`."""

    def __init__(self, step, read_steps):
        self.step = step
        self.read_steps = read_steps

    def __array__(self, dtype=None, copy=None):
        self.read_steps.append(self.step)
        return np.array(1.0)


@pytest.fixture
def writer(tmp_directory):
    return MetricWriter(tmp_directory, first_step=0)


@pytest.fixture
def monitor(writer, monkeypatch):
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")
    return StepMonitor(writer, TrainSettings(steps=12), log_every=5, first_step=0, stage_name="test")


def test_step_monitor_reads_device_only_after_logging_steps(monitor):
    read_steps = []
    reads_by_step = {}
    for step in range(1, 13):
        monitor.add_metrics(
            range(step, step + 1), {"loss": RecordingArray(step, read_steps), "grad_norm": 1.0}
        )
        if read_steps:
            reads_by_step[step] = read_steps.copy()
            read_steps.clear()
    assert reads_by_step == {2: [1], 6: [2, 3, 4, 5], 11: [6, 7, 8, 9, 10]}


@pytest.mark.parametrize("name", ["loss", "grad_norm"])
def test_step_monitor_rejects_non_finite_value_between_logging_steps(monitor, name):
    monitor.add_metrics(
        range(2, 5), {"loss": np.ones(3), "grad_norm": np.ones(3), name: np.array([1, np.inf, 1])}
    )
    with pytest.raises(UserError, match="not finite at step 3"):
        monitor.process_pending_metrics()


def test_step_monitor_writes_logging_steps_and_ignores_inactive_steps(monitor, writer, tmp_directory):
    losses = np.append(np.arange(1.0, 13), np.nan)
    monitor.add_metrics(range(1, 13), {"loss": losses, "grad_norm": losses})
    monitor.process_pending_metrics()
    writer.close()
    rows = files.read_jsonl(tmp_directory / FILE)
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 1), (5, 5), (10, 10), (12, 12)]
    assert all(row["images_per_second"] > 0 for row in rows)


def test_metric_writer_discards_rows_after_resumed_step(writer, tmp_directory):
    for step in (1, 2, 3):
        writer.write(step, {"loss": 1.0})
    writer.close()
    MetricWriter(tmp_directory, first_step=2).close()
    assert [row["step"] for row in files.read_jsonl(tmp_directory / FILE)] == [1, 2]
