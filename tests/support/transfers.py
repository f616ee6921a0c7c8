"""Records the transfers between host and device."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np


@dataclasses.dataclass
class Transfers:
    to_device: list = dataclasses.field(default_factory=list)  # The ShapeDtypeStruct of each array.
    to_host: list = dataclasses.field(default_factory=list)


def count_bytes(arrays):
    return sum(array.size * array.dtype.itemsize for array in arrays)


@contextlib.contextmanager
def record_transfers():
    transfers = Transfers()

    def wrap(function, records, source_type):
        def record_and_call(tree, *args, **kwargs):
            leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, source_type)]
            records.extend(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
            return function(tree, *args, **kwargs)

        return record_and_call

    with (
        mock.patch.object(jax, "device_put", wrap(jax.device_put, transfers.to_device, np.ndarray)),
        mock.patch.object(jax, "device_get", wrap(jax.device_get, transfers.to_host, jax.Array)),
    ):
        yield transfers
