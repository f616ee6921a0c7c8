"""The training step of every objective. It is written for one device, and run by shard_map or pmap."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from data_prep.errors import require
from data_prep.execution import process_group
from webseg_jax.engine import optimizer
from webseg_jax.engine.augmentation import render_windows
from webseg_jax.engine.devices import BATCH_SHARDED, REPLICATED, shard_to_devices
from webseg_jax.engine.feature_store import gather_rows
from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.models.network import Variables
from webseg_jax.objectives.base import Batch, Result
from webseg_jax.ops.platform import KernelChoices, get_compiler_options, is_cpu_target, use_kernel_choices
from webseg_jax.settings import TrainSettings

TrainState = dict[str, Any]  # The keys are `step`, `params`, `stats` and `optimizer`.
Metrics = dict[str, Array]
BoundObjective = Callable[..., Result]  # (variables, batch, keys, prelude=False)
RESIDENT_FEATURES_KEY = "resident_features"  # The batch entry that `feature_row` indexes.


def build_batch_layout(settings: TrainSettings, device_count: int) -> np.ndarray:
    """Returns [devices, micro-batches, rows]: each row's index in the global batch, or -1 for padding.

    A micro-batch has the same examples for any `device_count`.
    """
    micro_batch_size = settings.batch_size // settings.accumulate
    offsets = np.arange(micro_batch_size + -micro_batch_size % device_count).reshape(device_count, 1, -1)
    starts = micro_batch_size * np.arange(settings.accumulate)[:, None]
    return np.where(offsets < micro_batch_size, starts + offsets, -1)


def run_device_step(
    objective: BoundObjective, settings: TrainSettings, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """Runs one optimizer step on one device's rows. Each term is its global sum over its global count."""
    layout = jnp.asarray(build_batch_layout(settings, jax.lax.axis_size(DATA_AXIS)))
    example_indices = layout[jax.lax.axis_index(DATA_AXIS)]
    step_key = jax.random.fold_in(jax.random.key(settings.seed), state["step"])
    keys = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, step_key)))(example_indices)
    micro_batches = (
        jax.tree.map(lambda leaf: leaf.reshape(*example_indices.shape, *leaf.shape[1:]), batch),
        keys,
    )

    def sum_terms(params: Variables, stats: Variables, micro_batch: tuple[Batch, Array]) -> tuple[Any, ...]:
        """Returns the sums and the counts of (losses, metrics) on this device, and the new statistics."""
        result = objective({"params": params, "stats": stats}, *micro_batch)
        weights = micro_batch[0]["weight"]
        sums, counts = (
            tuple(
                {name: (term[index] * weights).sum() for name, term in terms.items()}
                for terms in (result.losses, result.metrics)
            )
            for index in (0, 1)
        )
        return sums, counts, result.stats

    def compute_loss(
        params: Variables, stats: Variables, micro_batch: tuple[Batch, Array], global_counts: Any
    ) -> tuple[Array, Any]:
        sums, local_counts, stats = sum_terms(params, stats, micro_batch)
        if global_counts is None:
            global_counts = jax.lax.psum(local_counts, DATA_AXIS)
        losses, metrics = jax.tree.map(
            lambda total, count: total / jnp.maximum(count, 1), sums, global_counts
        )
        loss = sum(losses.values(), jnp.zeros(()))
        return loss, ({"loss": loss, **losses, **metrics}, stats)

    params = state["params"]
    compute_gradients = jax.grad(compute_loss, has_aux=True)
    if settings.accumulate == 1:
        micro_batch = jax.tree.map(lambda leaf: leaf[0], micro_batches)
        gradients, (metrics, stats) = compute_gradients(params, state["stats"], micro_batch, None)
    else:
        # Counts depend only on the labels, so XLA removes the network from this pass.
        counts = jax.lax.map(lambda inputs: sum_terms(params, state["stats"], inputs)[1], micro_batches)
        global_counts = jax.lax.psum(jax.tree.map(jnp.sum, counts), DATA_AXIS)

        def accumulate_gradients(
            carry: tuple[Variables, Variables], micro_batch: tuple[Batch, Array]
        ) -> tuple[Any, Metrics]:
            gradient_sum, stats = carry
            gradients, (metrics, stats) = compute_gradients(params, stats, micro_batch, global_counts)
            return (optax.tree.add(gradient_sum, gradients), stats), metrics

        initial_carry = optax.tree.zeros_like(params), state["stats"]
        (gradients, stats), metrics = _scan(accumulate_gradients, initial_carry, micro_batches)
        metrics = jax.tree.map(jnp.sum, metrics)

    gradients, metrics = jax.lax.psum((gradients, metrics), DATA_AXIS)
    updates, optimizer_state = optimizer.build_optimizer(settings).update(
        gradients, state["optimizer"], params
    )
    metrics |= {
        "grad_norm": optax.tree.norm(gradients),
        "learning_rate": optimizer.compute_learning_rate(settings, state["step"]),
    }
    new_state = {
        "step": state["step"] + 1,
        "params": optax.apply_updates(params, updates),
        "stats": stats,
        "optimizer": optimizer_state,
    }
    return new_state, metrics


def run_device_dispatch(
    objective: BoundObjective, settings: TrainSettings, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """Runs the steps of one `TrainLoader` batch on one device.

    With the key `is_active`, the leaves are [rows, steps, ...] and the metrics [steps]. An inactive step
    leaves the state unchanged, so one program serves dispatches of any length.
    """
    batch = dict(batch)
    resident_features = batch.pop(RESIDENT_FEATURES_KEY, None)
    is_active = batch.pop("is_active", None)

    def run_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        batch = dict(batch)
        if resident_features is not None:
            batch["features"] = gather_rows(resident_features, batch.pop("feature_row"))
        if "window" in batch:
            batch["image"] = render_windows(batch.pop("window"))
        return run_device_step(objective, settings, state, batch)

    def run_masked_step(state: TrainState, inputs: tuple[Batch, Array]) -> tuple[TrainState, Metrics]:
        new_state, metrics = run_step(state, inputs[0])
        return optax.tree.where(inputs[1], new_state, state), metrics

    if is_active is None:
        return run_step(state, batch)
    return _scan(
        run_masked_step, state, (jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch), is_active[0])
    )


def _scan(function: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    # XLA's CPU backend runs a loop body many times slower than the same code outside a loop.
    return jax.lax.scan(function, carry, inputs, unroll=is_cpu_target())


class TrainStep:
    """Runs `run_device_dispatch` on every device of a mesh, and donates the state.

    It compiles one program, and a second for the prelude, which omits some loss terms.
    """

    def __init__(
        self,
        objective: BoundObjective,
        settings: TrainSettings,
        mesh: Mesh | AbstractMesh,
        parallel: str = "shard_map",
        kernel_choices: KernelChoices | None = None,
    ) -> None:
        require(
            parallel != "pmap" or process_group.get_process_group().process_count == 1,
            "engine.parallel=pmap supports only one host; use shard_map",
        )
        self.objective = objective
        self.settings = settings
        self.mesh: Any = mesh
        self.parallel = parallel
        self.kernel_choices = kernel_choices or KernelChoices()
        self._compiled_by_prelude: dict[bool, Any] = {}

    def build_step_function(self, prelude: bool = False) -> Any:
        """Returns the jitted function (state, batch) -> (state, metrics)."""
        objective = functools.partial(self.objective, prelude=True) if prelude else self.objective

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            with use_kernel_choices(self.kernel_choices):
                return run_device_dispatch(objective, self.settings, state, batch)

        if self.parallel == "pmap":
            devices = list(self.mesh.devices.flat)
            return jax.pmap(
                train_step, DATA_AXIS, in_axes=(None, 0), out_axes=None, devices=devices, donate_argnums=0
            )
        sharded_step = jax.shard_map(
            train_step,
            mesh=self.mesh,
            in_specs=(REPLICATED, BATCH_SHARDED),
            out_specs=REPLICATED,
            check_vma=False,
        )
        return jax.jit(sharded_step, donate_argnums=0)

    def create_state(self, variables: Variables) -> TrainState:
        """Returns the state at step 0, on the host. Building it there avoids compiling a program."""
        params, stats = jax.device_get((variables["params"], variables.get("stats", {})))
        # The moments and counters of every supported optimizer start at zero.
        optimizer_shapes = jax.eval_shape(optimizer.build_optimizer(self.settings).init, params)
        optimizer_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), optimizer_shapes)
        return {
            "step": np.zeros((), np.int32),
            "params": params,
            "stats": stats,
            "optimizer": optimizer_state,
        }

    def replicate_state(self, state: TrainState) -> TrainState:
        """Returns a copy of a host state on every device."""
        # A CPU device may share memory with a NumPy array, and the step overwrites the donated state.
        return shard_to_devices(jax.tree.map(np.array, state), self.mesh, REPLICATED)

    def create_replicated_state(self, variables: Variables) -> TrainState:
        return self.replicate_state(self.create_state(variables))

    def describe_state(self, variables: Variables) -> TrainState:
        """Returns the shapes, dtypes and shardings of the replicated state."""
        sharding = NamedSharding(self.mesh, REPLICATED)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            self.create_state(variables),
        )

    def shard_batch(self, batch: Batch) -> Batch:
        """Transfers this host's rows of a batch to its devices."""
        if self.parallel == "pmap":
            batch = jax.tree.map(lambda leaf: leaf.reshape(self.mesh.size, -1, *leaf.shape[1:]), batch)
        return shard_to_devices(batch, self.mesh, BATCH_SHARDED)

    def compile(self, state: TrainState, batch: Batch, prelude: bool = False) -> Any:
        """Compiles and stores the program. `state` and `batch` may be abstract."""
        with use_kernel_choices(self.kernel_choices):
            compiled = self.build_step_function(prelude).lower(state, batch).compile(get_compiler_options())
        self._compiled_by_prelude[prelude] = compiled
        return compiled

    def __call__(self, state: TrainState, batch: Batch, prelude: bool = False) -> tuple[TrainState, Metrics]:
        compiled = self._compiled_by_prelude.get(prelude) or self.compile(state, batch, prelude)
        return compiled(state, batch)
