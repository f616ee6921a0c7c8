"""Functions that run on one device at a time, from any thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import make_single_device_sharding

from webseg_jax.engine.devices import Device, PyTree, initialize_runtime
from webseg_jax.ops import platform


class Program(NamedTuple):
    """A function and the shapes of its arguments, for compilation without data."""

    name: str
    function: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]


class KeyedCache:
    """Computes each key's value once. Threads that need the same key wait, and other keys proceed."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, compute_value: Callable[[], Any]) -> Any:
        if key not in self._values:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._values:
                    self._values[key] = compute_value()
        return self._values[key]


class DeviceConstants:
    """Arrays, such as weights, that are loaded on first use and transferred once to each device."""

    def __init__(self, load: Callable[[], PyTree]) -> None:
        self._load = load
        self._cache = KeyedCache()

    def get(self, device: Device) -> PyTree:
        return self._cache.get(device, lambda: jax.device_put(self._cache.get(None, self._load), device))


class DeviceFunction:
    """`function`, compiled once for each device and set of argument shapes.

    With `constants`, they are its first argument. No collective is involved, so threads may call it
    concurrently and in any order.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        constants: DeviceConstants | None = None,
        donate_argnums: tuple[int, ...] = (),
    ) -> None:
        initialize_runtime()
        self._jitted = jax.jit(function, donate_argnums=donate_argnums)
        self._constants = constants
        self._kernel_choices = platform.get_kernel_choices()  # Thread-local, so worker threads lack them.
        self._executables = KeyedCache()

    def __call__(self, device: Device, *arguments: PyTree) -> PyTree:
        """Transfers `arguments` to `device` and starts the computation. The result stays on the device."""
        arguments = jax.device_put(arguments, device)
        return self.compile(device, *arguments)(*self._get_constants(device), *arguments)

    def compile(self, device: Device, *arguments: PyTree) -> Any:
        """Returns the executable for `arguments`, which may be arrays or `ShapeDtypeStruct`s."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = tuple((leaf.shape, leaf.dtype) for leaf in leaves)

        def compile_executable() -> Any:
            sharding = make_single_device_sharding(device)
            leaf_shapes = [jax.ShapeDtypeStruct(*leaf, sharding=sharding) for leaf in signature]
            shapes = jax.tree.unflatten(structure, leaf_shapes)
            with platform.use_kernel_choices(self._kernel_choices):
                lowered = self._jitted.lower(*self._get_constants(device), *shapes)
                return lowered.compile(platform.get_compiler_options())

        return self._executables.get((device, structure, signature), compile_executable)

    def _get_constants(self, device: Device) -> tuple[PyTree, ...]:
        return (self._constants.get(device),) if self._constants else ()


@functools.lru_cache(maxsize=64)
def get_device_function(function: Callable[..., PyTree], **static_arguments: Hashable) -> DeviceFunction:
    """Returns a process-wide `DeviceFunction` of `function` with `static_arguments` bound."""
    bound_function = functools.partial(function, **static_arguments)
    return DeviceFunction(functools.update_wrapper(bound_function, function, updated=()))


def precompile(compile_program: Callable[[], object]) -> None:
    """Calls `compile_program` on a new thread, so that compilation overlaps with the caller's work."""

    def compile_silently() -> None:
        with contextlib.suppress(Exception):  # The first real call compiles again, and raises the error.
            compile_program()

    threading.Thread(target=compile_silently).start()
