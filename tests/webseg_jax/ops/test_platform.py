import jax

from webseg_jax.ops import platform
from webseg_jax.ops.platform import KernelChoices


def test_jit_traces_again_for_each_target_and_choice():
    traces = []

    @jax.jit
    def record_trace():
        traces.append((platform.get_kernel_platform(), platform.get_kernel_choices().winograd))

    for capability in ((9, 0), (7, 5), (9, 0)):
        with platform.override_target_platform("cuda", capability):
            record_trace.trace()
    with platform.override_target_platform("cpu"), platform.use_kernel_choices(KernelChoices(winograd=False)):
        record_trace.trace()
        with platform.use_reference_kernels():
            record_trace.trace()
    assert traces == [("cuda", True), ("cuda", True), ("cpu", False), ("reference", True)]


def test_get_compiler_options_passes_gpu_choices_only_to_cuda():
    with platform.use_kernel_choices(KernelChoices(triton_gemm=False, command_buffers=False)):
        with platform.override_target_platform("cuda", (9, 0)):
            expected = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_command_buffer": ""}
            assert platform.get_compiler_options() == expected
        with platform.override_target_platform("tpu"):
            assert platform.get_compiler_options() == {}
