"""Pools on a GPU, in real sidecars that call cuda-bindings and NIXL. Only the driver is a stand-in."""

import asyncio
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from kvbaton.setup_error import SetupError
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton.v1.tier_pb2 import LoadRequest, SaveRequest, TierAddress
from kvbaton.v1.tier_pb2_grpc import TierServiceStub
from kvbaton_sidecar.staging import SLOT_BYTES, SLOTS
from support import stand_in_gpu
from support.stand_in_gpu import GPUS, NIXL_READS_VRAM, NIXL_TAKES_VRAM

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NIXL and the stand-in run only on Linux")

NIXL, GRPC = pb.TRANSPORT_NIXL, pb.TRANSPORT_GRPC
NIXL_STAGED, GRPC_STAGED = pb.TRANSPORT_NIXL_STAGED, pb.TRANSPORT_GRPC_STAGED
SIZE = 2 * SLOT_BYTES + 4096
WHOLE = [(0, 0, SIZE)]

# Reads its pool through the array interface, as torch would, then stays for as long as its sidecar does.
WORKER = """
import asyncio, ctypes, pathlib, sys
from kvbaton_engine.worker.sidecar import LocalSidecar
async def main():
    sidecar = await LocalSidecar.connect(pathlib.Path(sys.argv[1]), 4096, 1, sys.argv[2])
    array = sidecar.memory.__cuda_array_interface__
    print(ctypes.string_at(array["data"][0], *array["shape"]) == bytes(4096), sidecar.memory.gpu.number, flush=True)
    await sidecar.stay_attached(60, lambda: None)
asyncio.run(main())
"""
# The transfer check of `kvbaton doctor`, between the sidecars at two sockets.
DOCTOR = """
import asyncio, pathlib, sys
from kvbaton_engine.doctor.transfer import check_transfer
print(asyncio.run(check_transfer([*map(pathlib.Path, sys.argv[1:3])], sys.argv[3:], 1)))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in_gpu.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def on_gpu(start, driver):
    return lambda prelude="", gpu=GPUS[1], **env: start(prelude, gpu, **driver | env)


async def attached(*sidecars):
    await asyncio.gather(*(sidecar.attach(SIZE) for sidecar in sidecars))
    return [sidecar.fill(seed) for seed, sidecar in enumerate(sidecars)]


async def status(call):
    with pytest.raises(AioRpcError) as raised:
        await call
    return raised.value.code()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def copies_all(source, destination):
    destination.bytes[:] = 0
    await destination.pull(source.source, WHOLE)
    return np.array_equal(destination.bytes, source.bytes)


async def stage(sidecar, source, *ranges):
    """A call that has asked for a batch of (offset, length)."""
    offsets, lengths = zip(*ranges, strict=True)
    batch = pb.ReadRequest(incarnation=source.incarnation, offsets=offsets, lengths=lengths, lease=source.lease)
    call = sidecar.stub.Stage()
    await call.write(pb.StageRequest(batch=batch))
    return call


async def test_bytes_land_between_any_two_kinds_of_pool_and_staging_is_never_silent(on_gpu):
    # The same GPU is number 1 to one of the direct sidecars, and number 0 to the other.
    direct = [on_gpu(NIXL_TAKES_VRAM), on_gpu(NIXL_TAKES_VRAM, CUDA_VISIBLE_DEVICES="1")]
    staged, by_grpc = [on_gpu(NIXL_READS_VRAM), on_gpu(NIXL_READS_VRAM, GPUS[0])], on_gpu()
    await asyncio.gather(attached(*direct, *staged), by_grpc.attach(SIZE, GRPC))
    kinds = dict.fromkeys(direct, NIXL) | dict.fromkeys(staged, NIXL_STAGED) | {by_grpc: GRPC_STAGED}
    for sidecar, kind in kinds.items():
        assert sidecar.attachment.response.transport == kind
        await until(lambda sidecar=sidecar: "serving a pool" in sidecar.log)
        assert ("staged through host memory" in sidecar.log) == (kind != NIXL)
        assert ("WARNING:kvbaton_sidecar.pool:NIXL cannot register VRAM" in sidecar.log) == (kind == NIXL_STAGED)
    assert not any("libtorch" in mapped.path for mapped in psutil.Process(direct[0].process.pid).memory_maps())

    rng = random.Random(0)
    ranges = [(rng.randrange(SIZE - 999), at * 1000, rng.randrange(1000)) for at in rng.sample(range(1000), 300)]
    ranges.insert(150, (7, SIZE - SLOT_BYTES - 99, SLOT_BYTES + 99))
    for source, destination in itertools.permutations(kinds, 2):
        source.fill()
        destination.bytes[:] = 0
        expected = np.zeros(SIZE, np.uint8)
        for origin, target, length in ranges:
            expected[target : target + length] = source.bytes[origin : origin + length]
        response = await destination.pull(source.source, ranges)
        assert response.transport == max(kinds[source], kinds[destination])
        assert response.cuda_ipc == (response.transport == NIXL)
        assert np.array_equal(destination.bytes, expected)

    source, destination = staged[0].fill(1), staged[1]
    destination.bytes[:] = 0
    part = SIZE // (4 * SLOTS)
    await asyncio.gather(*(destination.pull(source.source, [(at, at, part)]) for at in range(0, SIZE, part)))
    assert np.array_equal(destination.bytes, source.bytes)


async def test_slots_open_only_what_is_leased_and_always_come_back(on_gpu):
    source, destination = await attached(on_gpu(), on_gpu())
    narrow, forged = source.lend(2, (0, 100)), source.lend(3, (0, 100))
    forged.lease.lengths[0] = 200
    for lent, batch, code in [
        (narrow, (50, 51), StatusCode.PERMISSION_DENIED),
        (forged, (0, 1), StatusCode.PERMISSION_DENIED),
        (source.source, (SIZE, 1), StatusCode.INVALID_ARGUMENT),
        (source.source, (0, SLOT_BYTES + 1), StatusCode.INVALID_ARGUMENT),
    ]:
        assert await status((await stage(source, lent, batch)).read()) == code

    calls = [await stage(source, narrow, (0, 100)) for _ in range(SLOTS)]
    assert len({(await call.read()).slot for call in calls}) == SLOTS
    assert await status(destination.pull(source.source, WHOLE, 200)) == StatusCode.DEADLINE_EXCEEDED
    calls.pop().cancel()
    for _ in range(2):
        assert await copies_all(source, destination)


async def test_a_staged_pull_that_is_cut_short_fails_and_lands_nothing_afterwards(on_gpu):
    source, destination = await attached(on_gpu(), on_gpu())

    async def in_flight(lent):
        destination.bytes[:] = 0
        call = destination.pull(lent, WHOLE * 5000, 60_000)
        await until(lambda: destination.bytes[0])
        return call

    async def nothing_lands():
        destination.bytes[:] = 0
        await asyncio.sleep(0.1)
        return not destination.bytes.any()

    call = await in_flight(lent := source.lend(2, (0, SIZE)))
    await source.stub.EndLease(pb.EndLeaseRequest(incarnation=lent.incarnation, lease=lent.lease))
    assert await status(call) == StatusCode.PERMISSION_DENIED
    assert await nothing_lands()

    call = await in_flight(source.source)
    (await source.attach(SIZE)).fill(5)
    assert await status(call) in (StatusCode.FAILED_PRECONDITION, StatusCode.UNAVAILABLE)
    assert await nothing_lands()

    call = await in_flight(source.source)
    await destination.attach(SIZE)  # it would have exited, had the pull gone on
    await asyncio.gather(call, return_exceptions=True)
    assert await nothing_lands()

    call = await in_flight(source.source)
    source.kill()
    assert await status(call) == StatusCode.UNAVAILABLE
    assert await nothing_lands()


async def test_a_reader_holds_a_pool_in_vram_open_once_and_lets_go_as_soon_as_it_ends(on_gpu):
    tell = """
from kvbaton_sidecar.nixl_transport import NixlAgent
remove = NixlAgent.remove_peer
NixlAgent.remove_peer = lambda *arguments: (remove(*arguments), print("let go", flush=True))
"""
    source, destination = await attached(on_gpu(NIXL_TAKES_VRAM), on_gpu(NIXL_TAKES_VRAM + tell))

    def peers_open():
        return Path(f"/proc/{destination.process.pid}/maps").read_text().count("memfd:vram") - 1

    for _ in range(2):
        assert await copies_all(source, destination)
        assert peers_open() == 1
    assert "let go" not in destination.log
    await attached(source)
    await until(lambda: destination.log.count("let go") == 1 and not peers_open())
    assert await copies_all(source, destination)
    assert peers_open() == 1
    source.kill()
    await until(lambda: destination.log.count("let go") == 2 and not peers_open())


async def test_a_pool_that_cuda_ipc_cannot_reach_is_read_all_the_same(on_gpu):
    source, destination = await attached(on_gpu(NIXL_TAKES_VRAM), on_gpu(NIXL_TAKES_VRAM, GPUS[0]))
    assert await destination.pull(source.source, WHOLE) == pb.PullResponse(transport=NIXL, cuda_ipc=False)
    assert np.array_equal(destination.bytes, source.bytes)


async def test_doctor_names_the_path_between_pools_on_gpus(on_gpu, driver):
    sockets = [on_gpu(NIXL_TAKES_VRAM).socket for _ in range(2)]
    for gpus, path in [
        (GPUS[:1] * 2, "NIXL with CUDA IPC, between pools on one GPU"),
        (GPUS, "NIXL, between pools on two GPUs"),
    ]:
        command = [sys.executable, "-c", DOCTOR, *sockets, *gpus]
        said = subprocess.run(command, env=os.environ | driver, capture_output=True, text=True)
        assert f"passed=True, detail='{path}: " in said.stdout, said


async def test_a_gpu_that_admits_one_process_is_refused_with_the_remedy(on_gpu):
    with pytest.raises(SetupError, match=r"EXCLUSIVE_PROCESS.*--compute-mode=DEFAULT"):
        await on_gpu(EXCLUSIVE_GPU="1").attach(SIZE)


async def test_a_worker_finds_its_gpu_by_uuid_and_ends_with_its_sidecar(on_gpu, driver):
    sidecar = on_gpu()
    for size, gpu, cause in [
        (4096, "GPU-0", f"not among those that this process sees .{GPUS[0]}"),
        (2**40, GPUS[0], "OUT_OF_MEM"),
    ]:
        sidecar.gpu = gpu
        with pytest.raises(SetupError, match=cause):
            await sidecar.attach(size)
    await attached(sidecar)  # the worker's pool is a new one, and this one is freed first
    await sidecar.detach()

    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    env = os.environ | driver | {"CUDA_VISIBLE_DEVICES": "1,0"}
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER, sidecar.socket, GPUS[1], env=env, **pipes
    )
    assert await worker.stdout.readline() == b"True 0\n"
    sidecar.kill()
    assert b"its sidecar has gone, and with it the KV pool on the GPU" in (await worker.communicate())[1]


async def test_a_fault_of_the_gpu_ends_the_sidecar(on_gpu):
    sidecar = await on_gpu(FAULTY_GPU="1").attach(SIZE, GRPC)
    assert await status(sidecar.pull(sidecar.source, WHOLE)) == StatusCode.UNAVAILABLE
    assert sidecar.process.wait() == 1
    assert "cuMemcpyHtoDAsync failed with CUDA_ERROR_ECC_UNCORRECTABLE" in sidecar.log


async def test_blocks_go_from_vram_to_each_tier_and_back(on_gpu, folder):
    tiers = pb.TierConfig(host_bytes=2 * SIZE, disk_bytes=2 * SIZE, disk_path=str(folder))
    sidecar, half = await on_gpu().attach(SIZE, GRPC, tiers=tiers), SIZE // 2
    stub = TierServiceStub(sidecar.channel)
    for name in ("host", "disk"):
        tier = TierAddress(incarnation=sidecar.source.incarnation, name=name, fingerprint=bytes(32))
        saved = sidecar.fill().bytes[half:].copy()
        blocks = [{"key": b"kept", "offset": half, "length": half}, {"key": b"stale", "length": 9}]
        call = stub.Save([SaveRequest(tier=tier, blocks=blocks), SaveRequest(stale=[1])])
        assert [response.done.written_bytes async for response in call] == [0, half]

        sidecar.bytes[:] = 0
        whole = {"source_offsets": [0], "destination_offsets": [0], "lengths": [half]}
        loads = [{"key": b"kept", **whole}, {"key": b"stale", **whole}]
        response = await stub.Load(LoadRequest(tier=tier, blocks=loads, timeout_ms=20_000))
        assert response.problem.startswith("1 of 2")
        assert np.array_equal(sidecar.bytes[:half], saved) and not sidecar.bytes[half:].any()
