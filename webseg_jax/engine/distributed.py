"""Connects this process to the other hosts of a pod or a cluster job."""

import itertools
import os
from typing import Any

import jax
from flax import serialization

from data_prep.errors import UserError, require
from data_prep.execution import process_group

_HEARTBEAT_TIMEOUT_SECONDS = 30  # After this, JAX considers a host failed and terminates the others.
_BARRIER_TIMEOUT_MS = 7 * 86_400_000  # The main process may crawl for hours while the others wait.


def distribute(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Initializes `jax.distributed`. Call it on every host, before any other JAX or webseg function.

    Args:
        coordinator: HOST:PORT of process 0. Without the three arguments, JAX detects the cluster.
        num_processes: The number of processes.
        process_id: The index of this process, from 0.
    """
    argument_count = sum(value is not None for value in (coordinator, num_processes, process_id))
    require(
        argument_count in (0, 3), "give --coordinator, --num-processes and --process-id together, or none"
    )
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM between stages.
    disable_sharded_autotuning()
    is_loopback = (coordinator or "").startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate" if argument_count else None,
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (ValueError, IndexError) as error:
        raise UserError(
            f"cannot connect to the cluster ({error}); give --coordinator, --num-processes and --process-id"
        ) from error
    group = _create_process_group()
    process_group.set_process_group(group)
    device_counts = group.all_gather(jax.local_device_count())
    require(
        len(set(device_counts)) == 1,
        f"the hosts have different device counts ({device_counts}); give each the same number of devices",
    )


def disable_sharded_autotuning() -> None:
    """Makes each GPU host autotune its own programs. XLA reads the flag when the backend starts.

    By default, XLA divides the autotuning of a program among the hosts, and each waits for the others'
    results. A host that loads the program from its own compilation cache never publishes its part.
    """
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}".strip()


def _create_process_group() -> process_group.ProcessGroup:
    """Returns a group that gathers through the key-value store of the coordination service.

    JAX's `process_allgather` is a device collective, which times out while another host is still working.
    """
    from jax._src.distributed import global_state

    client: Any = global_state.client
    process_index = jax.process_index()
    process_count = jax.process_count()
    call_counter = itertools.count()

    def all_gather(value: Any) -> list[Any]:
        call_index = next(call_counter)
        key = f"webseg/{call_index}"
        payload = serialization.msgpack_serialize(_convert_tuples_to_lists([value]), in_place=True)
        client.key_value_set_bytes(f"{key}/{process_index}", payload)
        client.wait_at_barrier(key, _BARRIER_TIMEOUT_MS)
        if call_index > 0 and process_index == 0:  # After the barrier, every host has read the previous call.
            client.key_value_delete(f"webseg/{call_index - 1}")
        payloads = dict(client.key_value_dir_get_bytes(key))
        return [
            serialization.msgpack_restore(payloads[f"{key}/{index}"])[0] for index in range(process_count)
        ]

    return process_group.ProcessGroup(process_index, process_count, all_gather)


def _convert_tuples_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_tuples_to_lists(item) for key, item in value.items()}
    return list(map(_convert_tuples_to_lists, value)) if isinstance(value, list | tuple) else value
