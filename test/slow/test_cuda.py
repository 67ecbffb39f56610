"""Refocusing on CUDA against the CPU kernels, and the compilation of all Triton kernels.

Without a GPU, the same code runs on CPU tensors and in Triton's interpreter.
"""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.flight import Flight
from deep_forest_core.grid import MetricGrid
from deep_forest_infer import focal_stack
from deep_forest_infer.lightfield import refocus
from deep_forest_infer.nn import cuda
from support import simulated_device  # noqa: F401  It enables Triton's interpreter.
from support.paths import REPOSITORY_ROOT
from support.synthetic_flights import BAND_COUNTS, PIXEL_DTYPES, SEEDS, create_random_flight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

with_each_backend = pytest.mark.parametrize("use_triton", [False, True], ids=["torch", "triton"])

# Prints the size of each kernel's binary for a Jetson Orin and for an H100.
COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from deep_forest_infer.lightfield.kernel_triton import TILE_SHAPE, refocus_kernel
from deep_forest_infer.model.unet.kernel_triton import hit_kernel, pass_kernel, surface_kernel
from deep_forest_infer.reconstruction.plane_sweep import kernel_triton as sweep
from deep_forest_infer.reconstruction.plane_sweep.surface_cuda import aggregate_kernel

def compile_kernel(kernel, argument_types, constants, capability):
    types = [*argument_types.split(), *["constexpr"] * len(constants)]
    named_constants = dict(zip(kernel.arg_names[-len(constants):], constants))
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), named_constants)
    print(len(triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]))

types = "*i64 *fp32 *fp32 *fp32 *i16 fp32 fp32 i32 i32 i32 i32"
for capability in (87, 90):
    compile_kernel(refocus_kernel, f"*i32 {types}", (3, 4, True, False, *TILE_SHAPE), capability)
    compile_kernel(refocus_kernel, f"*fp32 {types}", (1, 1, False, True, *TILE_SHAPE), capability)
    for kernel, leading_types, integer_count, constants in (
        (sweep.locate_kernel, "*i64 *fp64 *u8 *i64", 6, (512,)),
        (sweep.vote_kernel, "*i64 *u8", 2, (4, 128, True)),
        (sweep.rank_kernel, "*u8 *i64 *fp32 *fp32", 7, (512,)),
        (aggregate_kernel, "*fp32 *i64 *fp32 fp32 fp32", 6, (16, 64)),
        (hit_kernel, "*i32 *i64 *fp32 *fp32", 3, (256,)),
        (pass_kernel, "*i64 *fp64 *i64 *fp64 *i64 *i64 *i32", 5, (256,)),
        (surface_kernel, "*i64 *fp64 *fp64 *fp32 *fp32 *i64 *i64 *fp32", 4, (256,)),
    ):
        compile_kernel(kernel, leading_types + " i32" * integer_count, constants, capability)
"""


def run_with_cpu_and_cuda_kernels(function, *, use_triton):
    """Return the result of `function` with the CPU kernels, and then with the CUDA kernels."""
    if use_triton:
        pytest.importorskip("triton")
    results = []
    for device in (None, DEVICE):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda, "find_cuda_device", lambda device=device: device)
            patch.setattr(cuda, "is_triton_available", lambda: use_triton)
            patch.setattr(refocus, "MIN_CUDA_SAMPLES", 0)
            results.append(function())
    return results


@with_each_backend
@given(SEEDS, BAND_COUNTS, PIXEL_DTYPES, st.booleans())
@settings(max_examples=8)
def test_cuda_focal_stack_matches_cpu(use_triton, seed, band_count, dtype, use_metric_grid):
    views = create_random_flight(
        seed, band_count, dtype, tilt_sigma_deg=3, altitude_sigma_m=1, vary_cameras=True
    ).views
    mask = np.random.default_rng(seed).random(views[2].image.shape[:2]) > 0.3
    views[2] = replace(views[2], mask=mask)
    grid = MetricGrid.from_bounds((-22, -9, 0, 22, 9, 1.5), 0.5)
    options = {"grid": grid} if use_metric_grid else {"heights": [0, 9]}
    expected, actual = run_with_cpu_and_cuda_kernels(
        lambda: focal_stack(Flight(views), variance=True, **options), use_triton=use_triton
    )
    has_equal_count = actual.views == expected.views  # Samples on a mask's edge may differ.
    assert has_equal_count.mean() > 0.999
    assert expected.views.max() > 1
    np.testing.assert_allclose(
        actual.mean[has_equal_count], expected.mean[has_equal_count], atol=2e-4
    )
    np.testing.assert_allclose(
        actual.variance[has_equal_count], expected.variance[has_equal_count], atol=2e-4
    )


@with_each_backend
def test_cuda_rgb_stack_matches_rectified_cpu_stack(use_triton):
    flight = create_random_flight(3, 3, tilt_sigma_deg=2, blur_sigma_px=3)
    expected, actual = run_with_cpu_and_cuda_kernels(
        lambda: focal_stack(flight, np.arange(8)), use_triton=use_triton
    )
    assert np.median(np.abs(actual.mean - expected.mean)) < 0.003


def test_triton_kernels_compile_for_orin_and_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", COMPILE_SCRIPT], env=environment, cwd=REPOSITORY_ROOT
    )
    binary_sizes = [int(size) for size in output.split()]
    assert len(binary_sizes) == 18
    assert min(binary_sizes) > 5000
