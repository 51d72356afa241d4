"""Our FlashInfer calls against the source of the pinned release, which cannot be imported without a GPU."""

import ast
import inspect
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from kvbaton_engine.backends.cuda.flashinfer_attention import FlashInferAttention
from kvbaton_engine.backends.cuda.self_check import fault
from support.cuda import FP8, stale_cache
from support.flashinfer_contract import stand_in

WRAPPER = "BatchPrefillWithPagedKVCacheWrapper"


@pytest.fixture(scope="module")
def source():
    """Reads a file of the wheel that `make test-flashinfer` downloads."""
    (path,) = (Path(__file__).parents[2] / "build/flashinfer").glob("*.whl")
    with ZipFile(path) as wheel:
        yield lambda name: wheel.read(f"flashinfer/{name}").decode()


@pytest.fixture(scope="module")
def calls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flashinfer", module := stand_in())
        assert fault(FlashInferAttention, stale_cache(32, head_dim=64, dtype=FP8), 2) is None
    return module.calls


def signature(method):
    """Without its annotations and the values of its defaults, which need the module."""
    for argument in ast.walk(method.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    method.args.defaults = [ast.Constant(None)] * len(method.args.defaults)
    method.args.kw_defaults = [default and ast.Constant(None) for default in method.args.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(method.args)}: None"))


def test_each_call_binds_to_named_parameters(source, calls):
    assert WRAPPER in source("__init__.py")
    (wrapper,) = (node for node in ast.parse(source("prefill.py")).body if getattr(node, "name", "") == WRAPPER)
    # The last of a name is the one behind its overloads.
    signatures = {node.name: signature(node) for node in wrapper.body if isinstance(node, ast.FunctionDef)}
    assert {name for name, _, _ in calls} == {"__init__", "plan", "run"}
    for name, arguments, keywords in calls:
        bound = signatures[name].bind(None, *arguments, **keywords)
        assert not {"args", "kwargs"} & set(bound.arguments)


def test_the_planner_picks_its_query_tile_as_we_rely_on(source, calls):
    assert "self._max_total_num_rows or total_num_rows," in source("prefill.py")
    assert "max_seq_len = total_num_rows - batch_size + 1;" in source("data/include/flashinfer/attention/scheduler.cuh")
    assert "if (avg_packed_qo_len > 64 && head_dim < 256) {" in source("data/include/flashinfer/utils.cuh")
    for made in (keywords for name, _, keywords in calls if name == "__init__"):
        assert made["max_total_num_rows"] - len(made["paged_kv_last_page_len_buf"]) + 1 > 64


def test_a_window_starts_its_softmax_by_the_query_tile_which_is_why_triton_serves_windows(source):
    kernel = " ".join(source("data/include/flashinfer/attention/prefill.cuh").split())
    assert "kv_start_idx = sub_if_greater_or_zero( kv_len + (qo_tile_idx * CTA_TILE_Q) / group_size," in kernel


def test_spare_thread_blocks_are_masked_even_when_kv_is_not_split(source):
    planner = " ".join(source("data/include/flashinfer/attention/scheduler.cuh").split())
    assert "if (enable_cuda_graph) { plan_info.block_valid_mask_offset =" in planner
