"""Pools in real VRAM: CUDA IPC between a sidecar and torch, and each way between two sidecars."""

import asyncio
import os

import numpy as np
import psutil
import pytest

from kvbaton.runtime.launch import socket_path
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_engine.worker.sidecar import LocalSidecar
from support.answers import ask, assert_handed_off, ids
from support.cluster import Cluster, Process, free_port, is_alive, wait_until

pytestmark = pytest.mark.skipif(os.environ["KVBATON_BACKEND"] != "cuda", reason="for `make test-gpu`")

SIZE = 40 << 20
REFUSE_VRAM = """
import nixl_cu12._bindings as nixl
make = nixl.nixlRegDList
nixl.nixlRegDList = lambda kind, rows: make(kind, None if kind == nixl.VRAM_SEG else rows)
"""


@pytest.mark.parametrize(
    ("asked", "used"),
    [
        (pb.TRANSPORT_NIXL, pb.TRANSPORT_NIXL),
        (pb.TRANSPORT_NIXL, pb.TRANSPORT_NIXL_STAGED),
        (pb.TRANSPORT_GRPC, pb.TRANSPORT_GRPC_STAGED),
    ],
    ids=["nixl", "nixl_staged", "grpc_staged"],
)
async def test_what_one_worker_writes_reaches_another_s_tensor(tmp_path, asked, used):
    import torch

    env = {}
    if used == pb.TRANSPORT_NIXL_STAGED:
        (tmp_path / "sitecustomize.py").write_text(REFUSE_VRAM)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    devices, ports = (0, torch.cuda.device_count() - 1), (free_port(), free_port())
    gpus = [str(torch.cuda.get_device_properties(device).uuid) for device in devices]
    with (
        Process("sidecar", f"127.0.0.1:{ports[0]}", env=env),
        # Whatever its number is here, this one's GPU is its first.
        Process("sidecar", f"127.0.0.1:{ports[1]}", env=env | {"CUDA_VISIBLE_DEVICES": f"GPU-{gpus[1]}"}),
    ):
        sockets = [socket_path(str(port)) for port in ports]
        source, destination = await asyncio.gather(*map(LocalSidecar.connect, sockets, [SIZE] * 2, [asked] * 2, gpus))
        theirs = torch.as_tensor(source.memory, device=f"cuda:{devices[0]}")
        ours = torch.as_tensor(destination.memory, device=f"cuda:{devices[1]}")
        assert (ours.data_ptr(), ours.shape) == (destination.memory.address, (SIZE,))
        assert not ours.any()

        theirs.random_(1, 256)
        torch.cuda.synchronize(devices[0])
        ranges = [(at * 9973, at * 8192, 4097) for at in range(1000)] + [(5, SIZE // 2, SIZE // 2)]
        await destination.pull(source.lend(np.array([0]), np.array([SIZE])), np.array(ranges), 30_000)
        landed, written, expected = ours.cpu(), theirs.cpu(), torch.zeros(SIZE, dtype=torch.uint8)
        for origin, target, length in ranges:
            expected[target : target + length] = written[origin : origin + length]
        assert destination.transport == used
        assert torch.equal(landed, expected)


def test_a_worker_restarts_with_its_sidecar_and_hands_off_again(tiny, tiny_plain):
    with Cluster(tiny) as cluster:
        for name in ("ctx-0", "gen-0"):
            before = ids(70, f"before {name}")
            assert ask(cluster, before).choices == ask(tiny_plain, before).choices
            worker = psutil.Process(cluster.worker(name)["pids"][0])
            cluster.child(f"{name} sidecar").kill()
            wait_until(lambda worker=worker: not is_alive(worker), f"{name} to follow its sidecar")
            cluster.wait_whole()
        after = ids(70, "after")
        assert ask(cluster, after).choices == ask(tiny_plain, after).choices
        assert_handed_off(cluster)
        assert [worker["transport"] for worker in cluster.workers()] == ["nixl", "nixl"]
