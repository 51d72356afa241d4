"""Which backend and GPU a rank gets, which passes get a graph, and how large its pool is."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from kvbaton.cli.serve import _children
from kvbaton.config import WorkerConfig, parse_config
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends import choice, cuda
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.worker.memory import gpu_needs
from kvbaton_engine.worker.plan import plan_worker
from kvbaton_engine.worker.sizes import rank_sizes


@pytest.fixture
def host(monkeypatch):
    """Sets what the driver and torch say. A CUDA backend is then its device and its attention."""

    def host(gpus, cuda_torch=True, **environment):
        monkeypatch.setattr(choice, "usable_gpus", choice.usable_gpus.__wrapped__)
        monkeypatch.setattr(choice, "_driver_gpus", lambda: gpus)
        monkeypatch.setattr(torch.version, "cuda", "12.6" if cuda_torch else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda_torch)
        monkeypatch.setattr(cuda, "CudaBackend", lambda device, config, graphs, attention: (device, attention))
        for name in ("BACKEND", "ATTENTION"):
            monkeypatch.setenv(f"KVBATON_{name}", environment.get(name, ""))

    return host


def test_a_gpu_is_used_if_there_is_one_and_ranks_take_them_in_turn(host):
    host(2, ATTENTION=" Triton ")
    assert [choice.choose(WorkerConfig(), gpu) for gpu in range(3)] == [(f"cuda:{n}", "triton") for n in (0, 1, 0)]


@pytest.mark.parametrize(
    ("setup", "warns"),
    [({"gpus": 0}, False), ({"gpus": 1, "BACKEND": "native"}, False), ({"gpus": 1, "cuda_torch": False}, True)],
)
def test_otherwise_the_cpu_is_used_with_a_warning_if_a_gpu_goes_to_waste(host, caplog, setup, warns):
    host(**setup)
    assert choice.choose(WorkerConfig()).name == "native"
    assert ("install kvbaton[cuda]" in caplog.text) == warns


@pytest.mark.parametrize(
    ("setup", "complaint"),
    [
        ({"gpus": 0, "BACKEND": "cuda"}, "KVBATON_BACKEND is cuda, but there is no NVIDIA driver"),
        ({"gpus": 2, "BACKEND": "cuda", "cuda_torch": False}, "a CUDA build of torch"),
        ({"gpus": 2, "BACKEND": "rocm"}, "KVBATON_BACKEND must be one of auto, native, cuda, not 'rocm'"),
        ({"gpus": 2, "ATTENTION": "fa3"}, "KVBATON_ATTENTION must be one of"),
        ({"gpus": 1}, "a worker of 2 ranks needs a GPU for each, but this host shows 1"),
    ],
)
def test_what_cannot_be_had_is_refused(host, setup, complaint):
    host(**setup)
    with pytest.raises(SetupError, match=complaint):
        choice.choose(WorkerConfig(tensor_parallel_size=2))


def test_a_host_with_no_gpu_imports_neither_torch_nor_triton():
    code = (
        "import sys, kvbaton_engine.worker.startup, kvbaton_engine.backends.choice as s;"
        "from kvbaton.config import WorkerConfig;"
        "print(s.choose(WorkerConfig()).name, {'torch', 'triton'} & set(sys.modules))"
    )
    environment = os.environ | {"KVBATON_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True) == "native set()\n"


def test_serve_gives_each_rank_its_own_place():
    ctx = {"urls": ["127.0.0.1:1", "127.0.0.1:2"], "pipeline_parallel_size": 2}
    config = parse_config({"context_servers": ctx, "generation_servers": {"urls": ["127.0.0.1:3"]}})
    with ExitStack() as cleanup:
        _, workers, _ = _children(config, cleanup)
    for worker, first in zip(workers, (0, 2, 4), strict=True):
        assert {f"--first-gpu={first}", "--ranks-on-host=5"} <= set(worker.command)


@pytest.mark.parametrize(
    ("graphs", "keys", "rows"),
    [
        ({}, {"max_batch_size": 40}, (1, 2, 4, 8, 16, 32, 40)),
        ({}, {"max_batch_size": 999}, (1, 2, 4, 8, *range(16, 129, 16))),
        ({"max_batch_size": 3}, {}, (1, 2, 3)),
        ({"batch_sizes": [5, 1, 256]}, {}, (1, 5, 64)),
        (
            {"batch_sizes": [1, 4]},
            {"speculative_config": {"decoding_type": "NGram"}, "max_num_tokens": 18},
            (1, 4, 5, 18),
        ),
        ({"enabled": False}, {}, ()),
    ],
)
def test_graphs_are_of_the_configured_sizes(graphs, keys, rows):
    assert GraphSizes.of(WorkerConfig(cuda_graph_config=graphs, **keys)).rows == rows


@pytest.mark.parametrize(("padding", "sizes"), [(True, [2, 2, 4, 4, 0]), (False, [0, 2, 0, 4, 0])])
def test_a_pass_takes_the_smallest_graph_that_it_may(padding, sizes):
    graphs = GraphSizes.of(WorkerConfig(cuda_graph_config={"batch_sizes": [2, 4], "enable_padding": padding}))
    assert [graphs.for_pass(tokens) for tokens in range(1, 6)] == sizes
    assert graphs.for_pass(0) == 0


@pytest.mark.parametrize(("fraction", "keys"), [(None, {}), (0.3, {"tensor_parallel_size": 2})])
def test_each_ranks_pool_is_the_fraction_of_what_the_model_leaves_of_its_gpu(tiny, fraction, keys):
    config = WorkerConfig(kv_cache_config={"free_gpu_memory_fraction": fraction}, **keys)
    plan = plan_worker(tiny, config)
    needs = gpu_needs(config, plan.architecture, plan.limits, rank_sizes(tiny, config)[0].weight_bytes)
    for layout in plan_worker(tiny, config, gpu_share=needs + 10**7).layouts:
        assert pool_bytes(layout) == pytest.approx((fraction or 0.9) * 10**7, rel=0.01)
    with pytest.raises(SetupError, match="too little memory"):
        plan_worker(tiny, config, gpu_share=needs // 2)
