import asyncio
import random
import signal
import sys

import numpy as np
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from kvbaton.v1 import transfer_pb2 as pb

NIXL, GRPC = pb.TRANSPORT_NIXL, pb.TRANSPORT_GRPC
SIZE = 8 << 20
WHOLE = [(0, 0, SIZE)]
TCP = {"UCX_TLS": "tcp"}

needs_nixl = pytest.mark.skipif(sys.platform != "linux", reason="NIXL runs only on Linux")
BY_NIXL = pytest.param(NIXL, {}, id="nixl", marks=needs_nixl)
BY_TCP = pytest.param(NIXL, TCP, id="nixl-tcp", marks=needs_nixl)
BY_GRPC = pytest.param(GRPC, {}, id="grpc")
every_way = pytest.mark.parametrize(("transport", "env"), [BY_NIXL, BY_TCP, BY_GRPC])
# Cross-memory attach needs nothing of the source's process, which hides what happens to a transfer in flight.
over_a_network = pytest.mark.parametrize(("transport", "env"), [BY_TCP, BY_GRPC])

# Refuses process_vm_readv with EPERM, as a container's seccomp profile can. Each row is a classic BPF instruction.
FORBID_CMA = """
import ctypes, platform, struct
number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
rows = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # no new privileges
assert prctl(22, word(2), struct.pack("HP", len(rows), ctypes.addressof(code))) == 0
"""
WITHOUT_NIXL = "import sys; sys.modules['nixl_cu12'] = None"


async def attached(*sidecars, transport=NIXL):
    """The last is the destination, and the others are filled."""
    await asyncio.gather(*(sidecar.attach(SIZE, transport) for sidecar in sidecars))
    for seed, sidecar in enumerate(sidecars[:-1]):
        sidecar.fill(seed)
    return sidecars


async def copies_all(source, destination):
    destination.bytes[:] = 0
    response = await destination.pull(source.source, WHOLE)
    assert np.array_equal(destination.bytes, source.bytes)
    return response.transport


async def in_flight(source, destination, timeout_ms=20_000, copies=500, ranges=WHOLE, patience_ms=0):
    """A pull whose first bytes have landed. It copies the pool over and over, so that a test can act meanwhile."""
    destination.bytes[:] = 0
    call = destination.pull(source.source, ranges * copies, timeout_ms, patience_ms)
    while not destination.bytes[0]:
        assert not call.done()
        await asyncio.sleep(0.002)
    return call


async def failure(call):
    with pytest.raises(AioRpcError) as raised:
        await call
    return raised.value


async def nothing_lands(destination):
    destination.bytes[:] = 0
    await asyncio.sleep(0.2)
    return not destination.bytes.any()


@every_way
async def test_scattered_ranges_land_and_nothing_else_changes(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    rng = random.Random(0)
    small = [(rng.randrange(SIZE - 2048), slot * 2048, rng.randrange(2049)) for slot in rng.sample(range(4096), 3000)]
    large = [(7, SIZE - 1_310_720, 1_310_720), (SIZE - 1_310_720, 1, 1_310_720)]
    for ranges in (small, large, [], [(SIZE, SIZE, 0)]):
        destination.bytes[:] = 0
        expected = np.zeros(SIZE, np.uint8)
        for origin, target, length in ranges:
            expected[target : target + length] = source.bytes[origin : origin + length]
        assert (await destination.pull(source.source, ranges)).transport == transport
        assert np.array_equal(destination.bytes, expected)

    destination.bytes[:] = 0
    part = SIZE // 64
    await asyncio.gather(*(destination.pull(source.source, [(i * part, i * part, part)]) for i in range(64)))
    assert np.array_equal(destination.bytes, source.bytes)


@pytest.mark.parametrize(("transport", "env"), [BY_NIXL, BY_GRPC])
async def test_bad_ranges_are_refused_before_any_byte_moves(start, transport, env):
    source, destination = await attached(start(), start(), transport=transport)
    for bad, side in [
        ((SIZE - 1, 0, 2), "source"),
        ((0, SIZE - 1, 2), "destination"),
        ((2**64 - 1, 0, 2), "source"),
        ((1, 1, 2**64 - 1), "destination"),
    ]:
        error = await failure(destination.pull(source.source, [(0, 0, 8), bad]))
        assert error.code() == StatusCode.INVALID_ARGUMENT
        assert "range 1" in error.details() and side in error.details()
    uneven = pb.PullRequest(source=source.source, source_offsets=[0], lengths=[1], timeout_ms=1000)
    outside = pb.ReadRequest(
        incarnation=source.source.incarnation, offsets=[SIZE], lengths=[1], lease=source.source.lease
    )
    for call in (
        destination.stub.Pull(uneven),
        destination.pull(source.source, WHOLE, 0),
        source.stub.Read(outside).read(),
    ):
        assert (await failure(call)).code() == StatusCode.INVALID_ARGUMENT
    assert not destination.bytes.any()
    await copies_all(source, destination)


@every_way
async def test_a_replaced_pool_is_never_read_in_place_of_the_old(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    for seed in range(1, 4):
        await copies_all(source, destination)
        old = source.source
        (await source.attach(SIZE, transport)).fill(seed)
        assert (await failure(destination.pull(old, WHOLE))).code() == StatusCode.FAILED_PRECONDITION
    await copies_all(source, destination)


@every_way
async def test_a_sidecar_restarted_on_its_port_adopts_the_pool_and_is_read_again(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    await copies_all(source, destination)
    before, old = source.bytes.copy(), source.source
    source.kill()
    await source.attachment.closed()
    assert (await failure(destination.pull(old, WHOLE))).code() == StatusCode.UNAVAILABLE
    source.start(source.port)
    await source.attach(SIZE, transport, adopt=True)
    assert source.source.address == old.address and source.source.incarnation != old.incarnation
    await copies_all(source, destination)
    assert np.array_equal(destination.bytes, before)


@every_way
async def test_a_source_killed_in_flight_fails_only_that_pull(start, transport, env):
    source, other, destination = await attached(start(**env), start(**env), start(**env), transport=transport)
    call = await in_flight(source, destination)
    source.kill()
    assert (await failure(call)).code() == StatusCode.UNAVAILABLE
    assert await nothing_lands(destination)
    await copies_all(other, destination)


@every_way
async def test_a_source_whose_worker_goes_in_flight_harms_neither_sidecar(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    call = await in_flight(source, destination, copies=80)
    (await source.attach(SIZE, transport)).fill(9)
    await asyncio.gather(call, return_exceptions=True)
    assert await nothing_lands(destination)
    await copies_all(source, destination)


@needs_nixl
async def test_nothing_lands_after_a_source_goes_while_the_reads_are_still_being_posted(start):
    source, destination = await attached(start(), start())
    for _ in range(3):  # NIXL left reads queued in most such tries, not in all
        call = await in_flight(source, destination, timeout_ms=60_000, copies=200_000, ranges=[(0, 0, 16_384)])
        (await source.attach(SIZE, NIXL)).fill(9)
        await asyncio.gather(call, return_exceptions=True)
        assert await nothing_lands(destination)
    await copies_all(source, destination)


@over_a_network
async def test_a_source_that_is_already_frozen_only_times_out(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    await copies_all(source, destination)
    source.freeze()
    assert (await failure(destination.pull(source.source, WHOLE, 200))).code() == StatusCode.DEADLINE_EXCEEDED
    source.thaw()
    assert await nothing_lands(destination)
    await copies_all(source, destination)


@over_a_network
async def test_a_source_frozen_in_flight_blocks_no_other_and_lands_nothing_late(start, transport, env):
    source, other, destination = await attached(start(**env), start(**env), start(**env), transport=transport)
    await copies_all(other, destination)
    call = await in_flight(source, destination, timeout_ms=3000)
    source.freeze()
    await destination.pull(other.source, WHOLE)
    assert not call.done()
    error = await failure(call)
    if transport == NIXL:
        await destination.attachment.closed()
        assert destination.process.wait() == 1
        assert f"from {source.source.address} is still in progress" in destination.log
    else:
        assert error.code() == StatusCode.DEADLINE_EXCEEDED
    source.thaw()
    assert await nothing_lands(destination)


@over_a_network
async def test_a_pull_is_given_up_at_its_patience_unless_only_an_exit_could_stop_it(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    await copies_all(source, destination)
    call = await in_flight(source, destination, 600_000, copies=40, patience_ms=1000)
    source.freeze()
    unbegun = destination.pull(source.source, WHOLE, 600_000, patience_ms=1100)
    assert (await asyncio.wait_for(failure(unbegun), 20)).code() == StatusCode.DEADLINE_EXCEEDED
    if transport == NIXL:
        assert not call.done()
        source.thaw()
        await call
    else:
        assert (await asyncio.wait_for(failure(call), 20)).code() == StatusCode.DEADLINE_EXCEEDED
        source.thaw()
    assert await nothing_lands(destination)


@needs_nixl
async def test_a_late_transfer_is_reported_only_after_it_has_landed(start):
    source, destination = await attached(start(**TCP), start(**TCP))
    await copies_all(source, destination)
    call = await in_flight(source, destination, timeout_ms=500, copies=40)
    source.freeze()
    await asyncio.sleep(0.6)
    assert not call.done()
    source.thaw()
    assert (await failure(call)).code() == StatusCode.DEADLINE_EXCEEDED
    assert await nothing_lands(destination)
    await copies_all(source, destination)


@over_a_network
async def test_nothing_lands_once_a_stopping_sidecar_has_closed_its_socket(start, transport, env):
    source, destination = await attached(start(**env), start(**env), transport=transport)
    call = await in_flight(source, destination, copies=80)
    destination.process.send_signal(signal.SIGINT)
    await destination.attachment.closed()
    assert await nothing_lands(destination)
    await asyncio.gather(call, return_exceptions=True)


@needs_nixl
@pytest.mark.parametrize("trouble", [{"prelude": WITHOUT_NIXL}, {"UCX_TLS": "none"}], ids=["missing", "cannot-start"])
async def test_without_nixl_grpc_carries_the_bytes_and_says_so(start, trouble):
    lacking, having = await attached(start(**trouble), start())
    assert lacking.attachment.response.transport == GRPC
    assert having.attachment.response.transport == NIXL
    assert "WARNING" in lacking.log and "NIXL cannot start" in lacking.log
    assert await copies_all(lacking, having) == GRPC
    assert await copies_all(having.fill(1), lacking) == GRPC


@needs_nixl
async def test_nixl_works_where_cross_memory_attach_is_not_permitted(start):
    source, destination = await attached(start(FORBID_CMA), start(FORBID_CMA))
    assert await copies_all(source, destination) == NIXL
