"""Converts a model's prediction function to an ONNX graph. Only the child process of onnx.py imports it."""

import json

import jax
import jax.extend
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx_ir as ir
import onnxruntime
from jax import Array
from onnx_ir.passes import common as common_passes

from data_prep import __version__
from data_prep.errors import UserError
from webseg_jax.exporters import graph
from webseg_jax.exporters.primitive_rewrites import rewrite_primitives
from webseg_jax.segmenter import Segmenter

_OPSET_VERSION = 18
_TEST_IMAGE_SHAPE = (75, 100, 3)
_MAX_PROBABILITY_ERROR = 0.02


def convert_model(model: Segmenter) -> bytes:
    """Returns a serialized ONNX model: `image` [N, H, W, 3] -> `mask` and `probabilities`.

    A backbone or head may be the user's own, so the result is compared with `model` on one image.
    """
    image = np.random.default_rng(0).integers(256, size=_TEST_IMAGE_SHAPE, dtype=np.uint8)
    expected = graph.use_float32(model).with_inference(tile=0).predict_probabilities(image)
    try:
        content = ir.to_proto(_build_batch_model(model)).SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (actual,) = session.run(["probabilities"], {"image": image[None]})
        if not (difference := np.abs(actual[0] - expected).max()) <= _MAX_PROBABILITY_ERROR:
            raise ValueError(f"a probability differs from webseg's by {difference:.2f}")
    except MemoryError:
        raise
    except Exception as error:  # jax2onnx and ONNX Runtime have no common exception type.
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"cannot convert the backbone {model.backbone.name} with the head {model.head.name} to ONNX "
            f"({reason}); set --out to a file name that ends in .jax"
        ) from error
    return content


def _build_batch_model(model: Segmenter) -> ir.Model:
    onnx_model = _convert_image_function(model)
    ir.passes.Sequential(
        # The branches of the aspect ratios must share one copy of the weights.
        common_passes.LiftSubgraphInitializersToMainGraphPass(),
        common_passes.DeduplicateHashedInitializersPass(size_limit=len(model.weights_data)),
        # ONNX Runtime logs a warning for each Identity that an inner branch reads, and each unused constant.
        common_passes.IdentityEliminationPass(),
        common_passes.RemoveUnusedNodesPass(),
        common_passes.NameFixPass(),  # jax2onnx repeats names in nested branches.
    )(onnx_model)
    # jax2onnx declares a wrong shape for some intermediate values. A runtime infers the missing shapes.
    for node in onnx_model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    return ir.Model(
        _build_batch_graph(onnx_model.graph, len(model.classes)),
        ir_version=onnx_model.ir_version,
        producer_name="webseg",
        producer_version=__version__,
        metadata_props={"classes": json.dumps(model.classes)},
    )


def _convert_image_function(model: Segmenter) -> ir.Model:
    """Returns a model of one image: uint8 [H, W, 3] -> mask [H, W] and probabilities [H, W, C]."""

    def predict_image(image: Array) -> tuple[Array, Array]:
        probabilities = graph.predict_probabilities(model, image)
        return probabilities.argmax(-1).astype(jnp.uint8), probabilities

    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("H, W, 3"), jnp.uint8)
    # While it traces, jax2onnx replaces `jax.numpy` with functions that lack some arguments. A jaxpr that is
    # traced beforehand has only JAX's own primitives.
    jaxpr = jax.make_jaxpr(rewrite_primitives(predict_image))(image)
    function = jax.extend.core.jaxpr_as_fun(jaxpr)
    return jax2onnx.to_onnx(function, [image], opset=_OPSET_VERSION, return_mode="ir")


def _build_batch_graph(image_graph: ir.Graph, class_count: int) -> ir.Graph:
    """Applies `image_graph` to each image of a batch.

    All shapes in the network stay static this way. jax2onnx fails on some operations with a symbolic batch.
    """
    images = ir.val("image", ir.DataType.UINT8, ["N", "H", "W", 3])
    outputs = [
        ir.val("mask", ir.DataType.UINT8, ["N", "H", "W"]),
        ir.val("probabilities", ir.DataType.FLOAT, ["N", "H", "W", class_count]),
    ]
    scan = ir.node("Scan", [images], {"body": image_graph, "num_scan_inputs": 1}, outputs=outputs)
    return ir.Graph([images], outputs, nodes=[scan], opset_imports={"": _OPSET_VERSION}, name="webseg")
