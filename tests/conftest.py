"""Tests run on four CPU devices and contact no host except loopback and the model hub.

WEBSEG_TEST_PLATFORM=cuda runs them on the GPUs instead.
"""

import gc
import importlib.metadata
import logging
import os
import pathlib
import sys

os.environ.setdefault("WEBSEG_TEST_PLATFORM", "cpu")
os.environ |= {
    "JAX_PLATFORMS": os.environ["WEBSEG_TEST_PLATFORM"],
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share a GPU.
    "JAX_NUM_CPU_DEVICES": "4",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
# All workers and subprocesses share one compilation cache, which also persists between test runs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".jax_cache"))
# The tests' CPU programs are tiny, so compiling them takes far longer than running them. jaxlib 0.10 still
# has XLA's older emitters, which compile twice as fast.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0" * (os.environ["JAX_PLATFORMS"] == "cpu")
    + " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10."),
)
# With this set, WordNet is never downloaded. `make test` fetches it.
os.environ.setdefault("WNSEARCHDIR", "/usr/share/wordnet")
# A test that does not redirect a search service gets an invalid URL, never the real one.
os.environ |= {f"WEBSEG_{name}_URL": "unset" for name in ("OPENVERSE", "COMMONS", "FLICKR")}

import hypothesis
import pytest
from etils import epath

from data_prep.datasets import synthetic

gc.set_threshold(50_000)  # Tracing allocates many objects, and each full collection scans all JAX caches.
hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Marks each test under tests/integration or tests/parity with that directory's name."""
    for item in items:
        directories = item.path.relative_to(item.config.rootpath).parts
        for marker in {"integration", "parity"}.intersection(directories):
            item.add_marker(marker)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["WEBSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def reset_process_state():
    """Removes the command's log handler, whose captured stream closes with the test, and stored features."""
    yield
    logger = logging.getLogger("webseg")
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
    if input_provider := sys.modules.get("webseg_jax.engine.input_provider"):
        input_provider.release_features()


@pytest.fixture
def single_device(monkeypatch):
    import jax  # Deferred, so that the tests of data_prep do not import JAX.

    from webseg_jax.engine import devices

    mesh = devices.make_mesh(jax.devices()[:1])
    monkeypatch.setattr(devices, "make_mesh", lambda *_: mesh)


@pytest.fixture
def accelerator_pipeline(monkeypatch):
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")


@pytest.fixture
def tmp_directory(tmp_path):
    return epath.Path(tmp_path)


@pytest.fixture(scope="session")
def synthetic_data_directory(tmp_path_factory):
    """Generated images: `web/` for a `folder:` source, and `train/` and `val/` with masks."""
    directory = epath.Path(tmp_path_factory.mktemp("synthetic"))
    synthetic.write_noisy_web_dataset(directory / "web", 10, (60, 80))
    synthetic.write_segmentation_dataset(directory / "train", 12, (60, 80), seed=7)
    synthetic.write_segmentation_dataset(directory / "val", 6, (60, 80))
    return directory


@pytest.fixture(scope="session")
def real_data_directory():
    """Real images: the directory WEBSEG_TEST_DATA, with `voc/`, `coco/` and `formats/`."""
    if "WEBSEG_TEST_DATA" not in os.environ:
        pytest.skip("WEBSEG_TEST_DATA is not set")
    return pathlib.Path(os.environ["WEBSEG_TEST_DATA"])
