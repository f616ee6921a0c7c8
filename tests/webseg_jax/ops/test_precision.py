import pytest

from webseg_jax.ops import precision
from webseg_jax.ops.platform import override_target_platform


@pytest.mark.parametrize(
    ("target", "expected", "expected_if_float16_allowed"),
    [
        (("cuda", (6, 1)), "float32", "float32"),
        (("cuda", (7, 0)), "float32", "float16"),
        (("cuda", (7, 5)), "float32", "float16"),
        (("cuda", (8, 0)), "bfloat16", "bfloat16"),
        (("cuda", (12, 0)), "bfloat16", "bfloat16"),
        (("tpu",), "bfloat16", "bfloat16"),
    ],
)
def test_resolve_compute_dtype_follows_accelerator(target, expected, expected_if_float16_allowed):
    with override_target_platform(*target):
        assert precision.resolve_compute_dtype("bfloat16") == expected
        assert precision.resolve_compute_dtype("bfloat16", allow_float16=True) == expected_if_float16_allowed
        assert precision.resolve_compute_dtype("float32", allow_float16=True) == "float32"


@pytest.mark.parametrize(("supports_bfloat16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_resolve_compute_dtype_follows_cpu_features(monkeypatch, supports_bfloat16, expected):
    monkeypatch.setattr(precision, "_cpu_supports_bfloat16", lambda: supports_bfloat16)
    with override_target_platform("cpu"):
        assert precision.resolve_compute_dtype("bfloat16", allow_float16=True) == expected
