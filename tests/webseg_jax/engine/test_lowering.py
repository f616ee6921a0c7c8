import importlib.util

import pytest

from data_prep.errors import UserError
from webseg_jax.engine import lowering


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins") is not None, reason="a JAX plugin is installed")
def test_make_gpu_mesh_names_missing_plugin():
    with pytest.raises(UserError, match=r"CUDA plugin.*pip install"):
        lowering.make_gpu_mesh("t4")


def test_make_gpu_mesh_rejects_unknown_gpu():
    with pytest.raises(UserError, match="h200"):
        lowering.make_gpu_mesh("h200")
