import hypothesis
import numpy as np
from hypothesis import strategies

from webseg_jax.engine.hlo_kernels import count_shape_bytes, list_kernels, sum_traffic_bytes

HLO_TEXT = """HloModule example

%fused (a: f32[10]) -> bf16[10] {
  %a = f32[10]{0} parameter(0)
  ROOT %convert = bf16[10]{0} convert(%a)
}

%body (b: (s32[], f32[10])) -> (s32[], f32[10]) {
  %b = (s32[], f32[10]{0}) parameter(0)
  %index = s32[] get-tuple-element(%b), index=0
  %x = f32[10]{0} get-tuple-element(%b), index=1
  %sum = f32[10]{0} add(%x, %x), metadata={op_name="jit(f)/add"}
  ROOT %next = (s32[], f32[10]{0}) tuple(%index, %sum)
}

%condition (c: (s32[], f32[10])) -> pred[] {
  ROOT %constant = pred[] constant(true)
}

ENTRY %main (p: (s32[], f32[10])) -> bf16[10] {
  %p = (s32[], f32[10]{0}) parameter(0)
  %static = (s32[], f32[10]{0}) while(%p), body=%body, backend_config={"known_trip_count":{"n":"7"}}
  %dynamic = (s32[], f32[10]{0}) while(%static), condition=%condition, body=%body
  %i = s32[] get-tuple-element(%dynamic), index=0
  %branch = (s32[], f32[10]{0}) conditional(%i, %p, %p), branch_computations={%condition, %body}
  %y = f32[10]{0} get-tuple-element(%branch), index=1
  ROOT %fusion.1 = bf16[10]{0} fusion(%y), kind=kLoop, calls=%fused
}
"""


def test_list_kernels_follows_control_flow():
    kernels = list_kernels(HLO_TEXT)
    actual = [
        (kernel.name, kernel.traffic_bytes, kernel.launch_count, kernel.in_dynamic_loop) for kernel in kernels
    ]
    assert actual == [
        ("sum", 120, 7, False),
        ("sum", 120, 1, True),
        ("sum", 120, 1, False),
        ("fusion.1", 60, 1, False),
    ]
    assert sum_traffic_bytes(kernels) == 9 * 120 + 60


def test_list_kernels_counts_only_selected_part_of_indexed_operand():
    hlo_text = """
%fused (table: f32[1000], index: s32[]) -> f32[1,10] {
  %table = f32[1000]{0} parameter(0)
  %index = s32[] parameter(1)
  %rows = f32[100,10]{1,0} bitcast(%table)
  ROOT %row = f32[1,10]{1,0} dynamic-slice(%rows, %index, %index), dynamic_slice_sizes={1,10}
}

ENTRY %main (a: f32[1000], b: s32[]) -> f32[1,10] {
  %a = f32[1000]{0} parameter(0)
  %b = s32[] parameter(1)
  ROOT %fusion = f32[1,10]{1,0} fusion(%a, %b), kind=kLoop, calls=%fused
}
"""
    assert sum_traffic_bytes(list_kernels(hlo_text)) == 40 + 4 + 40


@hypothesis.given(
    dimensions=strategies.lists(strategies.integers(0, 9), max_size=4),
    dtypes=strategies.sampled_from([("pred", bool), ("u8", np.uint8), ("bf16", np.int16), ("s64", np.int64)]),
)
def test_count_shape_bytes_matches_numpy(dimensions, dtypes):
    hlo_dtype, numpy_dtype = dtypes
    shape = f"({hlo_dtype}[{','.join(map(str, dimensions))}]{{1,0}}, /*index=1*/f32[])"
    assert count_shape_bytes(shape) == np.zeros(dimensions, numpy_dtype).nbytes + 4
