import asyncio
import os
import signal
import stat
import sys
from socket import AF_UNIX, socket

import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.kv.shared_memory import allocate, attach, listen_for_workers
from kvbaton.setup_error import SetupError
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_sidecar.service import serve

SIZE = 1 << 20
GRPC = pb.TRANSPORT_GRPC


async def test_the_socket_is_private_and_is_removed_at_exit(start):
    sidecar = await start().attach(SIZE, GRPC)
    assert sidecar.attachment.response.pid == sidecar.process.pid
    assert stat.S_IMODE(sidecar.socket.stat().st_mode) == 0o600
    sidecar.process.send_signal(signal.SIGINT)
    await sidecar.attachment.closed()
    assert sidecar.process.wait() == 0
    assert not sidecar.socket.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL runs only on Linux")
async def test_an_untouched_pool_costs_nothing_and_torch_is_not_loaded(start):
    sidecar = await start().attach(4 << 30)
    assert sidecar.attachment.response.transport == pb.TRANSPORT_NIXL
    assert os.fstat(sidecar.fd).st_blocks == 0
    assert not any("libtorch" in mapped.path for mapped in psutil.Process(sidecar.process.pid).memory_maps())


async def test_each_worker_gets_a_new_pool_and_the_last_leaves_nothing_behind(start):
    sidecar = await start().attach(SIZE)
    process, incarnations = psutil.Process(sidecar.process.pid), set()
    for _ in range(4):
        sidecar.fill()
        incarnations.add(sidecar.source.incarnation)
        await sidecar.attach(SIZE)
        assert not sidecar.bytes.any()
    assert len(incarnations) == 4
    if sys.platform == "linux":
        assert sum("kvbaton-kv-pool" in mapped.path for mapped in process.memory_maps(grouped=False)) == 1


async def test_health_is_serving_only_with_a_worker(start):
    sidecar = await start().attach(SIZE, GRPC)
    states = HealthStub(sidecar.channel).Watch(HealthCheckRequest())
    assert (await states.read()).status == HealthCheckResponse.SERVING
    sidecar.attachment.close()
    assert (await states.read()).status == HealthCheckResponse.NOT_SERVING
    states.cancel()


async def test_a_second_worker_is_refused_and_the_first_is_unharmed(start):
    sidecar = await start().attach(SIZE, GRPC)
    with pytest.raises(SetupError, match="another worker"):
        await attach(sidecar.socket, pb.AttachRequest(pool_bytes=SIZE))
    description = await sidecar.stub.Describe(
        pb.DescribeRequest(incarnation=sidecar.source.incarnation, lease=sidecar.source.lease)
    )
    assert description.pool_bytes == SIZE


async def test_a_bad_request_is_refused_and_the_sidecar_goes_on(start):
    sidecar = start()
    for size in (0, 2**64 - 1):
        with pytest.raises(SetupError, match=f"cannot map a pool of {size} bytes"):
            await attach(sidecar.socket, pb.AttachRequest(pool_bytes=size))
    with os.fdopen(allocate(4096)) as small, pytest.raises(SetupError, match="has 4096 bytes"):
        await attach(sidecar.socket, pb.AttachRequest(pool_bytes=SIZE), small.fileno())
    with socket(AF_UNIX) as stranger:
        stranger.connect(str(sidecar.socket))
        stranger.sendall(b"\x02\x00\xff\xff")
        assert stranger.recv(1) == b""
    assert len((await sidecar.attach(SIZE, GRPC)).bytes) == SIZE


async def test_closing_an_attachment_wakes_all_who_wait_on_it(start):
    sidecar = await start().attach(SIZE, GRPC)
    waiters = [asyncio.create_task(sidecar.attachment.closed()) for _ in range(2)]
    assert not (await asyncio.wait(waiters, timeout=0.05))[0]
    sidecar.attachment.close()
    await asyncio.gather(*waiters)


async def test_a_live_socket_and_a_taken_port_are_setup_errors(start, folder):
    sidecar = await start().attach(SIZE, GRPC)
    with pytest.raises(SetupError, match="another sidecar"):
        await serve(sidecar.socket, "127.0.0.1", 0)
    assert sidecar.socket.is_socket()
    with pytest.raises(SetupError, match="port is taken"):
        await serve(folder / "other.sock", "127.0.0.1", sidecar.port)
    assert not (folder / "other.sock").exists()


def test_a_file_with_contents_is_not_replaced(folder):
    (path := folder / "notes").write_text("keep")
    with pytest.raises(SetupError, match="not a socket"), listen_for_workers(path):
        pass
    assert path.read_text() == "keep"


async def test_a_path_too_long_for_a_socket_is_a_setup_error_at_both_ends(folder):
    path = folder / ("x" * 200)
    with pytest.raises(SetupError, match="too long"):
        await serve(path, "127.0.0.1", 0)
    with pytest.raises(SetupError, match="too long"):
        await attach(path, pb.AttachRequest(pool_bytes=SIZE))
