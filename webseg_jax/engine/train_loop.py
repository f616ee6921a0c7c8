"""The training loop, with metrics, checkpoints and resumption."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import jax
from etils import epath

from data_prep.execution import process_group
from data_prep.execution.progress import create_progress_bar, logger
from webseg_jax.engine.checkpoints import CheckpointManager
from webseg_jax.engine.input_pipeline import TrainLoader
from webseg_jax.engine.metrics import MetricWriter, StepMonitor
from webseg_jax.engine.train_step import TrainState, TrainStep
from webseg_jax.models.network import Variables
from webseg_jax.paths import CHECKPOINTS_DIRECTORY
from webseg_jax.settings import EngineSettings


def run_train_loop(
    train_step: TrainStep,
    variables: Variables,
    loader: TrainLoader,
    stage_directory: epath.Path,
    engine: EngineSettings,
    stage_name: str,
    early_stopping: tuple[int, Callable[[int, Variables], bool]] | None = None,
) -> Variables:
    """Trains from `variables`, or from the latest checkpoint, and returns the result on the host.

    SIGTERM and SIGINT are deferred until a checkpoint of the completed steps has been written.

    Args:
        early_stopping: (interval, should_stop). Training ends at the first multiple of `interval` for which
            `should_stop(step, variables)` is true.
    """
    settings = train_step.settings
    group = process_group.get_process_group()
    prelude_step_count = math.ceil(settings.prelude * settings.steps)
    boundaries = [
        prelude_step_count,
        *(range(0, settings.steps, early_stopping[0]) if early_stopping else ()),
    ]

    def should_stop_early(step: int, state: TrainState) -> bool:
        if early_stopping is None or step == 0 or step % early_stopping[0]:
            return False
        return early_stopping[1](step, _fetch_variables(state))

    # `signal_stack` exits last, so the loader's workers stop before a deferred signal ends the process.
    with contextlib.ExitStack() as signal_stack, contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(
            contextlib.closing(CheckpointManager(stage_directory / CHECKPOINTS_DIRECTORY))
        )
        step, state = checkpoints.restore(train_step.create_state(variables))
        if step:
            logger.info(f"{stage_name}: resuming at step {step} of {settings.steps}")
        if step == settings.steps or should_stop_early(step, state):
            return _fetch_variables(state)

        batches = stack.enter_context(
            loader.open_batch_iterator(step, settings.steps, train_step.shard_batch, boundaries)
        )
        state = train_step.replicate_state(state)
        if train_step.parallel != "pmap":  # The loader's threads build the first batches meanwhile.
            train_step.compile(state, loader.describe_batch(train_step.mesh), step < prelude_step_count)

        received_signals = signal_stack.enter_context(_defer_signals())
        writer = stack.enter_context(contextlib.closing(MetricWriter(stage_directory, step)))
        monitor = StepMonitor(writer, settings, engine.log_every, step, stage_name)
        progress_bar = stack.enter_context(create_progress_bar(stage_name, settings.steps, step, "step"))
        checkpoint_time = time.monotonic()

        def save_checkpoint() -> None:
            monitor.process_pending_metrics()  # Raises an error unless every loss so far is finite.
            writer.flush()
            checkpoints.save(step, state)

        plan = loader.plan_dispatches(step, settings.steps, boundaries)
        for start, step in itertools.pairwise(plan):
            with monitor.measure_data_wait():
                batch = next(batches)
            state, metrics = train_step(state, batch, start < prelude_step_count)
            monitor.add_metrics(range(start + 1, step + 1), metrics)
            progress_bar.update(step - start)
            if should_stop_early(step, state) or step == settings.steps:
                break
            # All hosts must make the same decision, and they exchange their flags only at logging steps.
            if group.process_count > 1 and start // engine.log_every == step // engine.log_every:
                continue
            flags = [bool(received_signals), time.monotonic() - checkpoint_time >= engine.checkpoint_seconds]
            is_interrupted, is_checkpoint_due = map(any, zip(*group.all_gather(flags), strict=True))
            if is_interrupted:
                break
            if is_checkpoint_due:
                save_checkpoint()
                checkpoint_time = time.monotonic()

        monitor.process_pending_metrics()
        trained_variables = _fetch_variables(state)
        # The process ends before the stage stores its model, so even the last step needs a checkpoint.
        if any(group.all_gather(bool(received_signals))):
            save_checkpoint()
            checkpoints.close()
            group.all_gather(None)  # No host may exit before the checkpoint is complete.
            received_signals[:] = received_signals or [signal.SIGTERM]
            logger.warning(f"{stage_name}: stopping at step {step}; run the same command to resume")
    return trained_variables


def _fetch_variables(state: TrainState) -> Variables:
    return jax.device_get({"params": state["params"], "stats": state["stats"]})


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Records SIGTERM and SIGINT, and raises the first when the block ends. A second one is not deferred."""
    received_signals: list[int] = []
    original_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            if (handler := signal.getsignal(signal_number)) not in (None, signal.SIG_IGN):
                original_handlers[signal_number] = handler

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    for signal_number in original_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()
    if received_signals:
        signal.raise_signal(received_signals[0])
        raise KeyboardInterrupt  # The caller's handler returned, but the stage must not complete.
