import dataclasses

import jax
import numpy as np
import pytest

from webseg_jax.engine import tuning
from webseg_jax.ops.platform import KernelChoices, override_target_platform
from webseg_jax.settings import BackboneSettings

BACKBONE = BackboneSettings("resnet50", frozen=False)
CHOICES = KernelChoices(winograd=False, steps_per_dispatch=4)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_path))


def build_fake_trial(choices):
    if choices.attention == "cudnn":
        raise jax.errors.JaxRuntimeError("INTERNAL: no engine\nstack trace")
    throughput = 100 + 20 * choices.sliced_max_pool + 50 * choices.triton_gemm + 1 * choices.space_to_depth
    return tuning.Trial(
        program_digest=repr(dataclasses.replace(choices, winograd=True)),
        compute_check_values=lambda: [np.float32(np.nan if choices.triton_gemm else 1)],
        measure_throughput=lambda: throughput,
    )


def test_search_kernel_choices_keeps_only_faster_alternatives_with_equal_results():
    alternatives = [("winograd", False), ("attention", "cudnn")]
    alternatives += [(name, True) for name in ("sliced_max_pool", "triton_gemm", "space_to_depth")]
    choices, rows = tuning.search_kernel_choices(build_fake_trial, alternatives, "float32")
    assert choices == KernelChoices(sliced_max_pool=True)
    assert {row["change"]: row["outcome"] for row in rows} == {
        "none": "default",
        "attention=cudnn": "failed: INTERNAL: no engine",
        "sliced_max_pool=True": "selected",
        "triton_gemm=True": "different result",
        "space_to_depth=True": "not faster",
    }


def test_search_kernel_choices_ignores_drift_in_machine_speed():
    throughputs = iter([100, 150, 150])

    def build_trial(choices):
        return tuning.Trial(repr(choices), lambda: [np.float32(1)], lambda: next(throughputs))

    assert tuning.search_kernel_choices(build_trial, [("winograd", False)], "float32")[0] == KernelChoices()


def test_load_tuned_choices_matches_device_version_and_workload(monkeypatch, caplog):
    tuning.save_tuned_choices(BACKBONE, "sec", CHOICES)
    with caplog.at_level("INFO", "webseg"):
        assert tuning.load_shared_choices(dataclasses.replace(BACKBONE, weights="random"), "sec") == CHOICES
    assert "'winograd': False" in caplog.text
    assert tuning.load_tuned_choices(BACKBONE, "wilson") == KernelChoices()
    with override_target_platform("cuda", (9, 0)):
        assert tuning.load_tuned_choices(BACKBONE, "sec") == KernelChoices()
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    assert tuning.load_tuned_choices(BACKBONE, "sec") == KernelChoices()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "choices": {"unknown": 1}}'])
def test_load_tuned_choices_uses_defaults_for_corrupt_file(text, caplog):
    tuning.save_tuned_choices(BACKBONE, "sec", CHOICES).write_text(text)
    assert tuning.load_tuned_choices(BACKBONE, "sec") == KernelChoices()
    assert "bench --tune" in caplog.text
