import json
import logging
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import webseg_jax
from data_prep.errors import UserError
from data_prep.imaging import images
from tests import tiny
from tests.support import hybrid_model
from webseg_jax.cli import main

STANDALONE_SCRIPT = """
import sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
for name, batch in np.load("images.npz").items():
    mask, probabilities = session.run(["mask", "probabilities"], {"image": batch})
    np.savez(name, mask=mask, probabilities=probabilities)
assert not any(name.startswith(("webseg", "jax", "flax")) for name in sys.modules)
"""
# (N, H, W). They select the first, the middle and the last aspect ratio, and shrink and enlarge the image.
BATCH_SHAPES = [(1, 190, 70), (3, 31, 33), (2, 30, 131)]


def iterate_graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from iterate_graphs(attribute.g)


def get_tensor_type(value):
    tensor_type = value.type.tensor_type
    dimensions = [dimension.dim_param or dimension.dim_value for dimension in tensor_type.shape.dim]
    return onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type), dimensions


def check_model_structure(path):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {value.name: get_tensor_type(value) for value in [*model.graph.input, *model.graph.output]} == {
        "image": (np.uint8, ["N", "H", "W", 3]),
        "mask": (np.uint8, ["N", "H", "W"]),
        "probabilities": (np.float32, ["N", "H", "W", 4]),
    }
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["classes"]) == list(hybrid_model.CLASSES)
    graphs = list(iterate_graphs(model.graph))
    assert {node.domain for graph in graphs for node in graph.node} == {""}
    assert not model.functions
    # The five aspect ratios share the weights: the block's second MLP kernel is stored once.
    assert [list(tensor.dims) for graph in graphs for tensor in graph.initializer].count([64, 16]) == 1


def test_onnx_model_matches_predict_without_webseg(tmp_directory, capfd):
    model = hybrid_model.build_hybrid_model(keep_aspect=True)
    model.save(tmp_directory / "model")
    process_state = jnp.cumsum, list(logging.root.handlers)
    path = str(tmp_directory / "model.onnx")
    assert main(["export", str(tmp_directory / "model"), "--allow-code", "--out", path]) == 0
    assert (jnp.cumsum, logging.root.handlers) == process_state
    # Neither the converter nor ONNX Runtime's graph optimizer logs a warning.
    assert not re.findall(r"Traceback|onnx_ir|graph\w*\.cc", capfd.readouterr().err)
    check_model_structure(path)

    batches = {
        str(height): np.stack(
            [
                images.resize_image(tiny.make_random_image(seed, (5, 7, 3)), (height, width))
                for seed in range(count)
            ]
        )
        for count, height, width in BATCH_SHAPES
    }
    np.savez(tmp_directory / "images.npz", **batches)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_directory, check=True)
    for name, batch in batches.items():
        outputs = np.load(tmp_directory / f"{name}.npz")
        assert len(np.unique(outputs["mask"])) > 1
        assert (outputs["mask"] == np.stack(model.predict(list(batch)))).mean() > 0.995
        expected = np.stack(model.predict_probabilities(list(batch)))
        np.testing.assert_allclose(outputs["probabilities"], expected, atol=0.01)


def test_export_refuses_operation_that_onnx_lacks(tmp_directory):
    model = hybrid_model.build_hybrid_model(backbone_name="callback_backbone")
    with pytest.raises(UserError, match=r"cannot convert the backbone .*pure_callback.* ends in \.jax$"):
        webseg_jax.export(model, tmp_directory / "model.onnx")
    assert not (tmp_directory / "model.onnx").exists()
