"""Our FlashInfer calls against the source of the pinned release, which cannot be imported without a GPU."""

import ast
import inspect
import re
from pathlib import Path
from zipfile import ZipFile

import pytest

from kvbaton.model.architecture import CacheGroup
from kvbaton_engine.backends.cuda.attention import AttentionSpec
from kvbaton_engine.backends.cuda.checks.attention import AttentionTrial
from kvbaton_engine.backends.cuda.flashinfer_attention import HEAD_DIMS, FlashInferAttention
from support.cuda import stale_region
from support.flashinfer_contract import install_stand_in

MODE = "attention/batch_invariant/wrappers.py"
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
        calls, group = install_stand_in(patch), CacheGroup((0,), None, 1, 64)
        trial = AttentionTrial(group, stale_region(group, 1), AttentionSpec(0, 2, 1.0))
        assert not trial.fault(FlashInferAttention, like=FlashInferAttention)
    return calls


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


def test_the_mode_has_the_chips_and_heads_that_we_say(source):
    assert "ATTENTION_ARCHS = ((10, 0), (10, 3), (10, 7))" in source(MODE)
    listed = re.search(r"^HEAD_DIMS = (\(.*?\))", source("attention/batch_invariant/spec.py"), re.M | re.S)
    assert ast.literal_eval(listed[1]) == HEAD_DIMS


@pytest.mark.parametrize(
    "refused",
    ["use_cuda_graph=True with batch_invariant=True", "a scaled (fp8 / fp4) KV cache", "attention sinks", "non-causal"],
)
def test_the_mode_still_refuses_what_we_keep_from_it(source, refused):
    assert f'"{refused}' in source(MODE)


def test_its_kernels_are_compiled_by_the_package_that_the_fingerprint_names(source):
    assert "import cutlass" in source("attention/batch_invariant/fixup.py")
    assert "is_cute_dsl_available()" in source("batch_invariant/support.py")
