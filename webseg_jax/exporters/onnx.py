"""Serializes a model as ONNX, in a child process.

jax2onnx replaces functions of JAX and Flax for all threads, does not restore `jnp.cumsum`, and configures the
root logger. A child process keeps those changes out of the caller's program.
"""

import importlib.util
import logging

from data_prep.errors import require
from webseg_jax.engine import devices
from webseg_jax.segmenter import Segmenter


def serialize_onnx(model: Segmenter) -> bytes:
    """Returns the content of an ONNX file. docs/deploy.md describes its inputs, outputs and metadata."""
    require(
        importlib.util.find_spec("jax2onnx") is not None,
        'ONNX export needs jax2onnx; in the webseg source directory, run: pip install ".[onnx]"',
    )
    # Unlike a worker of multiprocessing, this one does not import the user's main script.
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1, env={"JAX_PLATFORMS": "cpu"}) as executor:
        return executor.submit(_convert_in_child_process, model).result()


def _convert_in_child_process(model: Segmenter) -> bytes:
    devices.initialize_runtime()  # The converter compiles many programs when it loads, so it needs the cache.
    # It also logs a traceback for each of its plugins for other libraries that it cannot import.
    logging.disable(logging.WARNING)
    from webseg_jax.exporters import onnx_conversion

    return onnx_conversion.convert_model(model)
