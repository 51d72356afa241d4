"""What holds when nothing has been configured."""

import asyncio

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import kvbaton
from kvbaton.net.credentials import CLUSTER_SECRET
from kvbaton.v1 import context_pb2, generation_pb2, handoff_pb2, transfer_pb2, worker_pb2
from kvbaton.v1.context_pb2_grpc import ContextServiceStub
from kvbaton.v1.handoff_pb2_grpc import HandoffServiceStub
from kvbaton.v1.job_pb2 import Choice
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub
from support.answers import ask, assert_handed_off, ids, total
from support.toy import toy_job


def listeners(process):
    return {found.laddr for found in process.net_connections("tcp") if found.status == psutil.CONN_LISTEN}


def test_every_listener_is_on_loopback(default):
    ask(default, ids(40, "listeners"))
    assert_handed_off(default)
    hosts = {found.laddr.ip for process in default.family() for found in process.net_connections("inet")}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    for worker in default.workers():
        if worker["transport"] == "nixl":
            assert len(listeners(psutil.Process(worker["sidecar_pids"][0]))) > 1  # gRPC's and NIXL's
    assert "anyone who can reach" not in default.log


def test_every_internal_call_needs_the_secret_that_serve_made(default):
    ctx, gen = default.worker("ctx-0"), default.worker("gen-0")
    secret = psutil.Process(ctx["pids"][0]).environ()[CLUSTER_SECRET]
    sidecar = default.wait_for_log(r"ctx-0-sidecar.* at (\S+) over")[1]
    for address, modules in [
        (ctx["address"], [context_pb2, handoff_pb2, worker_pb2]),
        (gen["address"], [generation_pb2, worker_pb2]),
        (sidecar, [transfer_pb2]),
    ]:
        services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
            for path in (f"/{service.full_name}/{method.name}" for service in services for method in service.methods):
                for metadata in ([], [("authorization", "Bearer another")]):
                    with pytest.raises(grpc.RpcError, match=CLUSTER_SECRET) as refusal:
                        next(channel.unary_stream(path)(b"", metadata=metadata, timeout=30))
                    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert default.log.count("the cluster secret is missing or wrong") == 3  # once by each
    assert len(secret) > 40 and secret not in default.log
    assert not any(secret in " ".join(process.cmdline()) for process in default.family())


async def test_an_offer_opens_its_own_blocks_until_it_is_released(default):
    ctx = default.worker("ctx-0")
    secret = [("authorization", f"Bearer {psutil.Process(ctx['pids'][0]).environ()[CLUSTER_SECRET]}")]
    direct = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(ctx["address"], direct) as channel:
        router, gen = (
            ContextServiceStub(channel).Prefill(metadata=secret),
            HandoffServiceStub(channel).Take(metadata=secret),
        )
        fingerprint = (await router.read()).status.fingerprint
        await router.write(
            context_pb2.PrefillRequest(submit={"job": toy_job(ids(40, 1), 5, "job", eos=False), "choices": [Choice()]})
        )
        await gen.write(handoff_pb2.TakeRequest(claim={"job_id": "job", "fingerprint": fingerprint}))
        offer = (await gen.read()).offer
        source, stride = offer.sidecar, offer.layout.regions[0].block_bytes
        (blocks,) = (group.ids for group in offer.groups.values())
        async with grpc.aio.insecure_channel(source.address, direct) as sidecar:

            async def read(block):
                request = transfer_pb2.ReadRequest(
                    incarnation=source.incarnation, lease=source.lease, offsets=[block * stride], lengths=[stride]
                )
                return (await TransferServiceStub(sidecar).Read(request, metadata=secret).read()).data

            assert sum(source.lease.lengths) == len(blocks) * stride
            assert len(await read(blocks[-1])) == stride
            with pytest.raises(grpc.aio.AioRpcError, match="outside the lease"):
                await read(min({*range(3)} - {*blocks}))
            await gen.write(handoff_pb2.TakeRequest(release={}))
            with pytest.raises(grpc.aio.AioRpcError, match="the lease has ended"):
                async with asyncio.timeout(30):
                    while await read(blocks[0]):
                        await asyncio.sleep(0.01)


def test_a_salt_keeps_tenants_apart_on_ctx_and_on_gen_and_changes_no_bit(default):
    prompt = ids(200, "salt")

    def measured(salt):
        def work():
            return total(default, "prompt_tokens_computed", "ctx"), total(default, "kv_bytes_received")

        before, reply = work(), ask(default, prompt, cache_salt=salt)
        return reply, [after - earlier for after, earlier in zip(work(), before, strict=True)]

    first, cold = measured("a")
    assert first.cached == 0 and cold[0] == 200 and cold[1] > 0
    for salt in ("b", None):
        reply, work = measured(salt)
        assert (reply, reply.cached, work) == (first, 0, cold)
    reply, warm = measured("a")
    assert reply == first and reply.cached >= 192 and warm[0] <= 8 and warm[1] < cold[1] / 10

    with kvbaton.Client(default.grpc_address) as client:
        for salt, cached in (("b", reply.cached), ("c", 0)):
            result = client.generate(tokens=prompt, max_tokens=8, temperature=0, cache_salt=salt)
            assert (result.text, result.usage.cached_tokens) == (first.text, cached)
        with pytest.raises(kvbaton.RequestError, match="cache_salt"):
            client.generate(tokens=prompt, cache_salt="")
