"""What Triton's compiler makes of the kernels for sm_90, as the backend launches them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

LEAST_SHARED_MEMORY = 99 * 1024  # that a thread block may have on any GPU that the backend accepts


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    program = Path(__file__).parents[3] / "support/for_hopper.py"
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    done = subprocess.run([sys.executable, "-P", program], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def named(binaries, *names):
    return [binary for binary in binaries["at start"] if binary["name"] in names]


def test_every_kernel_compiles_and_fits_in_shared_memory(binaries):
    model = {"_matmul", "_quantize", "_rms_norm", "_angles", "_store_kv", "_attend"}
    experts = {"_route", "_group", "_grouped_matmul", "_combine"}
    sampler = {"_masked_copy", "_penalize", "_edit", "_cut", "_race", "_weigh", "_log_totals"}
    assert {binary["name"] for binary in binaries["at start"]} == model | experts | sampler
    for binary in binaries["at start"]:
        assert ".target sm_90" in binary["ptx"]
        assert binary["shared"] <= LEAST_SHARED_MEMORY, binary["name"]


def test_one_binary_serves_every_batch_and_block_size(binaries):
    assert [binary["name"] for binary in binaries.get("for other batches", [])] == []


def test_products_are_on_the_tensor_cores_as_bf16_summed_in_fp32_or_as_int8_summed_in_int32(binaries):
    for binary in named(binaries, "_matmul", "_grouped_matmul", "_attend"):
        types = set(re.findall(r"wgmma\.mma_async\S*?k\d+\.(\w+\.\w+\.\w+)", binary["ptx"]))
        assert types == {"s32.s8.s8" if binary["integer"] else "f32.bf16.bf16"}


def test_activations_are_scaled_and_rounded_to_int8_without_approximate_division_or_fused_products(binaries):
    for binary in named(binaries, "_quantize"):
        assert set(re.findall(r"\s((?:div|rcp|fma)\S*f32)", binary["ptx"])) == {"div.rn.f32"}


def test_no_kernel_adds_atomically(binaries):
    assert not [binary["name"] for binary in binaries["at start"] if re.search(r"\s(atom|red)\.", binary["ptx"])]


def test_fp8_kv_is_rounded_to_nearest_and_saturated_as_the_interpreter_is_made_to(binaries):
    assert any("cvt.rn.satfinite.e4m3x2.f32" in binary["ptx"] for binary in named(binaries, "_store_kv"))
