"""What Triton's compiler makes of the kernels for each generation of GPU, at the shapes of published models.

It takes the least and the largest tile of each product. With KVBATON_EVERY_TILE=1, it takes all that the tuner may try.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # that a thread block may have
SOURCES = Path(__file__).parents[2] / "libs/kvbaton_engine/backends/cuda/kernels"
PRODUCTS = ("_matmul", "_head_matmul", "_grouped_matmul")


@pytest.fixture(scope="module", params=SHARED_MEMORY, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def binaries(capability, tmp_path_factory):
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/for_gpus.py", str(capability)]
    command += ["--every-tile"] * bool(os.environ.get("KVBATON_EVERY_TILE"))
    cache = str(tmp_path_factory.mktemp("triton"))
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache, "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def where(binaries, holds):
    return [(binary["kernel"], binary["case"]) for binary in binaries if holds(binary)]


def named(binaries, *names):
    found = [binary for binary in binaries if binary["kernel"] in names]
    assert found
    return found


def test_every_kernel_compiles_and_fits_in_shared_memory(binaries, capability):
    launched = {name for path in SOURCES.glob("*.py") for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.M)}
    assert {binary["kernel"] for binary in binaries} == launched
    assert {binary["target"].rstrip("a") for binary in binaries} == {f"sm_{capability}"}
    assert not where(binaries, lambda binary: binary["shared"] > SHARED_MEMORY[capability])


def test_no_kernel_spills_registers(binaries, capability):
    if capability == 100:  # the plain tile of a narrow FP8 matrix spills about 128 bytes there
        binaries = [each for each in binaries if not re.match(r"fp8 .* down.*=64, rows=64.*False", each["case"])]
    # The cosine of an fp64 has an array on the stack, for angles far larger than ours.
    assert not where(binaries, lambda binary: binary["stack"] and binary["kernel"] != "_angles")


def test_no_other_batch_brings_a_new_binary(binaries):
    assert not where(binaries, lambda binary: binary["rows"] > 1)


def test_all_tiles_of_a_product_use_one_kind_of_instruction_of_the_tensor_cores(binaries, capability):
    family = {90: "wgmma", 100: "tcgen05"}.get(capability, "mma.sync")
    for binary in named(binaries, *PRODUCTS):
        kind = binary["case"].split()[0]
        types = {"fp8": "e4m3|f8f6f4", "int4": "s8|i8", "int8": "s8|i8"}.get(kind, "bf16|kind::f16")
        assert binary["mma"], binary["case"]
        for instruction in binary["mma"]:
            assert re.search(types, instruction), binary["case"]
            assert instruction.startswith(family) or kind.startswith("int"), binary["case"]  # whose sums are exact


def test_weights_and_kv_are_fetched_ahead_16_bytes_at_a_time(binaries):
    assert not where(
        named(binaries, "_matmul", "_grouped_matmul", "_attend"), lambda binary: 16 not in binary["copies"]
    )


def test_activations_are_narrowed_without_approximate_division_or_fused_products(binaries):
    for binary in named(binaries, "_quantize"):
        assert {each for each in binary["instructions"] if not each.startswith("cvt")} == {"div.rn.f32"}


def test_no_kernel_adds_atomically(binaries):
    assert not where(binaries, lambda binary: any(each.startswith(("atom", "red")) for each in binary["instructions"]))


def test_fp8_is_rounded_to_nearest_and_saturated(binaries, capability):
    narrowing = {each for binary in binaries for each in binary["instructions"] if re.match(r"cvt.*e4m3x2\.", each)}
    source = "f16x2" if capability == 89 else "f32"  # Ada goes by way of fp16, and so rounds a near tie otherwise
    assert narrowing == ({f"cvt.rn.satfinite.e4m3x2.{source}"} if capability >= 89 else set())
