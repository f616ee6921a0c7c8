"""Descriptions of the GPUs that XLA can compile for without the hardware."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """The properties of a GPU that XLA's code generation and cost model read."""

    description: str
    compute_capability: tuple[int, int]
    memory_bytes: int  # Available to programs, which is less than the nominal size.
    memory_bytes_per_second: int
    l2_cache_bytes: int
    clock_ghz: float
    multiprocessor_count: int
    float32_units_per_multiprocessor: int
    threads_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    max_shared_bytes_per_block: int

    def format_target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto` in text format."""
        major, minor = self.compute_capability
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.description}"
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} }}
              device_memory_size: {self.memory_bytes}
              memory_bandwidth: {self.memory_bytes_per_second}
              l2_cache_size: {self.l2_cache_bytes}
              clock_rate_ghz: {self.clock_ghz}
              core_count: {self.multiprocessor_count}
              fpus_per_core: {self.float32_units_per_multiprocessor}
              threads_per_core_limit: {self.threads_per_multiprocessor}
              shared_memory_per_core: {self.shared_bytes_per_multiprocessor}
              shared_memory_per_block_optin: {self.max_shared_bytes_per_block}
              shared_memory_per_block: 49152
              threads_per_warp: 32
              threads_per_block_limit: 1024
              registers_per_core_limit: 65536
              registers_per_block_limit: 65536
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
            }}
        """


GPU_TARGETS = {
    "t4": GpuTarget(
        description="Tesla T4",
        compute_capability=(7, 5),
        memory_bytes=15_600_000_000,  # 16 GB, less the part that ECC and the driver reserve.
        memory_bytes_per_second=320_000_000_000,
        l2_cache_bytes=4 * 2**20,
        clock_ghz=1.59,
        multiprocessor_count=40,
        float32_units_per_multiprocessor=64,
        threads_per_multiprocessor=1024,
        shared_bytes_per_multiprocessor=64 * 2**10,
        max_shared_bytes_per_block=64 * 2**10,
    ),
    "a100": GpuTarget(
        description="NVIDIA A100-SXM4-40GB",
        compute_capability=(8, 0),
        memory_bytes=42_200_000_000,
        memory_bytes_per_second=1_555_000_000_000,
        l2_cache_bytes=40 * 2**20,
        clock_ghz=1.41,
        multiprocessor_count=108,
        float32_units_per_multiprocessor=64,
        threads_per_multiprocessor=2048,
        shared_bytes_per_multiprocessor=164 * 2**10,
        max_shared_bytes_per_block=163 * 2**10,
    ),
    "h100": GpuTarget(
        description="NVIDIA H100 80GB HBM3",
        compute_capability=(9, 0),
        memory_bytes=84_900_000_000,
        memory_bytes_per_second=3_352_000_000_000,
        l2_cache_bytes=50 * 2**20,
        clock_ghz=1.98,
        multiprocessor_count=132,
        float32_units_per_multiprocessor=128,
        threads_per_multiprocessor=2048,
        shared_bytes_per_multiprocessor=228 * 2**10,
        max_shared_bytes_per_block=227 * 2**10,
    ),
}
