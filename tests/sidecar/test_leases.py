import asyncio
import sys

import numpy as np
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kv.signed_lease import sign
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_sidecar.leases import Leases, NotLeased, check_covered

SIZE = 4096


def passes(check, *arguments):
    try:
        check(*arguments)
    except NotLeased:
        return False
    return True


@given(st.lists(st.integers(0, 9), unique=True, min_size=1), st.integers(0, 40), st.integers(0, 14))
def test_a_range_is_covered_just_when_each_of_its_bytes_is(blocks, offset, length):
    lease = sign(b"key", 1, np.array(blocks) * 4, np.array(blocks) * 4 + 4)
    leased = all(byte // 4 in blocks for byte in range(offset, offset + length))
    assert passes(check_covered, lease, np.array([offset], np.uint64), np.array([length], np.uint64)) == leased


@given(st.lists(st.integers(1, 8)))
def test_leases_end_in_any_order(ends):
    leases = Leases()
    signed = {serial: sign(leases.key, serial, np.array([0]), np.array([1])) for serial in range(1, 10)}
    for serial in ends:
        leases.end(signed[serial])
    assert {serial for serial, lease in signed.items() if not passes(leases.check, lease)} == set(ends)


@pytest.mark.parametrize("transport", [pb.TRANSPORT_GRPC, *[pb.TRANSPORT_NIXL] * (sys.platform == "linux")])
async def test_only_the_ranges_of_a_live_and_genuine_lease_can_be_read(start, transport):
    source, destination = await asyncio.gather(start().attach(SIZE, transport), start().attach(SIZE, transport))
    source.fill()

    async def refused(lent, offset, length, why):
        read = pb.ReadRequest(incarnation=lent.incarnation, lease=lent.lease, offsets=[offset], lengths=[length])
        for call in (destination.pull(lent, [(offset, 0, length)]), source.stub.Read(read).read()):
            with pytest.raises(AioRpcError, match=why) as refusal:
                await call
            assert refusal.value.code() is StatusCode.PERMISSION_DENIED

    lent, ended, widened, foreign, bare = (source.lend(serial, (100, 200), (300, 400)) for serial in range(2, 7))
    for offset, length in ((99, 2), (199, 2), (150, 200), (400, 1)):
        await refused(lent, offset, length, "outside the lease")
    widened.lease.lengths[0] = 200
    foreign.lease.CopyFrom(destination.source.lease)
    bare.ClearField("lease")
    for other in (widened, foreign, bare):
        await refused(other, 100, 1, "not signed")
    await source.stub.EndLease(pb.EndLeaseRequest(incarnation=ended.incarnation, lease=ended.lease))
    await refused(ended, 100, 1, "has ended")
    assert not destination.bytes.any()

    assert (await destination.pull(lent, [(300, 0, 100)])).transport == transport
    assert np.array_equal(destination.bytes[:100], source.bytes[300:400])
