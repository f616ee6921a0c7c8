"""Compilation for absent GPUs. These tests need JAX's CUDA plugin, but no GPU."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from webseg_jax.cli import main
from webseg_jax.engine import lowering
from webseg_jax.engine.device_function import Program
from webseg_jax.engine.input_provider import cast_for_inference, encode_images
from webseg_jax.models.pretrained import infer_variable_shapes
from webseg_jax.ops.attention import attention
from webseg_jax.settings import BackboneSettings
from webseg_jax.workflows import stage_programs

pytest.importorskip("jax_plugins.xla_cuda13")


def compile_dinov2(gpu):
    settings = BackboneSettings("dinov2-small-registers")
    with lowering.override_target_gpu(gpu):
        cast = functools.partial(cast_for_inference, dtype=settings.dtype)
        variables = jax.eval_shape(cast, infer_variable_shapes(settings))
    images = jax.ShapeDtypeStruct((64, 336, 336, 3), jnp.uint8)
    return lowering.compile_for_gpu(functools.partial(encode_images, settings), (variables, images), gpu)


def test_dinov2_moves_at_most_17_gb_on_h100():
    compiled = compile_dinov2("h100")
    assert 10e9 < compiled.traffic_bytes <= 17e9
    assert "__cudnn$fmha" in compiled.hlo_text


def test_dinov2_compiles_in_float16_on_t4():
    hlo_text = compile_dinov2("t4").hlo_text
    assert " f16[" in hlo_text
    assert "bf16[" not in hlo_text


def test_attention_gradient_compiles_for_odd_token_count():
    gradient = jax.grad(lambda x: attention(x, x, x).astype(jnp.float32).sum())
    compiled = lowering.compile_for_gpu(
        gradient, [jax.ShapeDtypeStruct((2, 577, 6, 64), jnp.bfloat16)], "a100"
    )
    assert "__cudnn$fmhaSoftmaxBackward" in compiled.hlo_text


def test_compile_for_gpu_counts_loop_iterations():
    def apply_sine_repeatedly(x):
        return jax.lax.fori_loop(0, 7, lambda _, y: jnp.sin(y), x)

    compiled = lowering.compile_for_gpu(
        apply_sine_repeatedly, [jax.ShapeDtypeStruct((10**6,), jnp.float32)], "t4"
    )
    assert 7 * 8e6 <= compiled.traffic_bytes < 9 * 8e6  # XLA may copy the argument before the loop.


def test_bench_compile_only_fails_when_program_exceeds_gpu_memory(capsys, monkeypatch):
    programs = [
        ("predict", Program(name, jnp.sin, (jax.ShapeDtypeStruct((row_count, 250_000), jnp.float32),)))
        for name, row_count in (("small", 5000), ("duplicate", 5000), ("large", 6000))  # 1 MB per row.
    ]
    monkeypatch.setattr(stage_programs, "iterate_training_programs", lambda *_: [])
    monkeypatch.setattr(stage_programs, "iterate_inference_programs", lambda *_: programs)
    assert main(["bench", "--config", "supervised", "--compile-only", "--gpu", "t4", "--json"]) == 2
    output = capsys.readouterr()
    rows = [(row["program"], row["memory_gb"], row["fits"]) for row in json.loads(output.out)["rows"]]
    assert rows == [("small", 10, True), ("large", 12, False)]
    assert "large of predict exceeds the 11.7 GB" in output.err
