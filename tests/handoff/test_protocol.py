"""The handoff stream of a real ctx worker, with the test playing router and gen."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvbaton.net.rpc import dial
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton.v1.generation_pb2_grpc import GenerationServiceStub
from kvbaton.v1.handoff_pb2 import TakeRequest
from kvbaton.v1.job_pb2 import Choice
from support.answers import ask, fold, ids, stream
from support.by_hand import ByHand
from support.checkpoints import make_checkpoint
from support.cluster import Cluster, wait_until
from support.peer import Peer
from support.toy import toy_job

LEASE_S = 3


@pytest.fixture(scope="module")
def split(tiny):
    config = {"max_num_tokens": 16, "cache_transceiver_config": {"kv_transfer_timeout_ms": 1000 * LEASE_S}}
    with Cluster(tiny, config) as cluster:
        yield cluster


@pytest.fixture
async def peer(split, request):
    peer = Peer()
    await peer.open(split.worker("ctx-0")["address"], request.node.name)
    yield peer
    await peer.channel.close()
    await asyncio.to_thread(split.wait_clean)


async def test_an_early_claim_hears_of_chunks_while_ctx_computes_on(peer, split):
    await peer.claim()
    await peer.submit(ids(1000, 1))
    offer, *chunks, last = await peer.read_to_handoff()

    assert [len(group.ids) for group in offer.offer.groups.values()] == [32]
    ready = [message.chunk_ready.tokens["target.0"] for message in chunks]
    assert len(ready) > 1 and ready == sorted(set(ready)) and ready[-1] < 1000
    assert last.handoff.ready.tokens["target.0"] == last.handoff.usage.prompt_tokens == 1000
    assert last.handoff.first_token == await peer.first_token()
    assert split.worker("ctx-0")["blocks_in_use"] == 32

    await peer.gen.write(TakeRequest(release=TakeRequest.Release()))
    assert (await peer.gen.read()).HasField("released")
    assert split.worker("ctx-0")["blocks_in_use"] == 0


async def test_a_late_claim_is_the_same_stream_with_no_chunks(peer):
    await peer.submit(ids(100, 2))
    await peer.first_token()
    await peer.claim()
    assert [message.WhichOneof("step") for message in await peer.read_to_handoff()] == ["offer", "handoff"]


async def test_a_lease_that_nobody_claims_lapses_on_an_idle_worker(peer, split):
    await peer.submit(ids(100, 3))
    await peer.first_token()
    await asyncio.to_thread(split.wait_clean)
    await peer.claim()
    with pytest.raises(grpc.aio.AioRpcError, match="the lease has lapsed"):
        await peer.gen.read()


async def test_a_lease_lasts_while_it_is_renewed_and_no_longer(peer, split):
    await peer.submit(ids(100, 4))
    await peer.claim()
    await peer.read_to_handoff()
    for _ in range(10):
        await asyncio.sleep(LEASE_S / 6)
        await peer.gen.write(TakeRequest(renew=TakeRequest.Renew()))
    assert split.worker("ctx-0")["blocks_in_use"] == 4
    with pytest.raises(grpc.aio.AioRpcError, match="the lease has lapsed"):
        await peer.gen.read()


@pytest.mark.parametrize("field", ["weights", "kv_dtype", "rope"])
async def test_a_claim_with_another_fingerprint_is_refused_by_field(peer, field):
    setattr(peer.fingerprint, field, "other")
    await peer.claim()
    with pytest.raises(grpc.aio.AioRpcError, match=f"{field} differs") as refusal:
        await peer.gen.read()
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


async def test_every_service_has_health_and_reflection(peer, split):
    await peer.submit(ids(3, 5))
    await peer.claim()
    addresses = {
        "TransferService": (await peer.gen.read()).offer.sidecar.address,
        "HandoffService": split.worker("ctx-0")["address"],
        "GenerationService": split.worker("gen-0")["address"],
        "InferenceService": split.grpc_address,
    }
    for service, address in addresses.items():
        with grpc.insecure_channel(address) as channel:
            name = f"kvbaton.v1.{service}"
            assert name in ProtoReflectionDescriptorDatabase(channel).get_services()
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert answer.status == answer.SERVING


def test_in_generation_first_kv_arrives_before_the_prefill_ends(tiny, tiny_plain, traps):
    with Cluster(tiny, {"schedule_style": "generation_first", "max_num_tokens": 8}, traps.env) as cluster:
        traps.set("ctx", 150, "hang")
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(ask, cluster, ids(200, 6))
            wait_until(lambda: cluster.worker("gen-0")["kv_bytes_received"])
            assert cluster.worker("ctx-0")["tokens_generated"] == 0
            traps.sprung("ctx")
            traps.release()
        assert reply.result() == ask(tiny_plain, ids(200, 6))


def test_a_ctx_with_other_weights_is_refused_by_field_and_gen_prefills(tiny, tiny_plain, tmp_path):
    with ByHand(tiny) as cluster:
        cluster.start("ctx-0", model=make_checkpoint(tmp_path, seed=1))
        cluster.start("gen-0")
        assert cluster.wait_for("ctx-0", detail="weights differs")["state"] == "down"
        assert "weights differs" in cluster.processes["router"].log
        assert ask(cluster, ids(20, 7)) == ask(tiny_plain, ids(20, 7))
        assert [worker["prompt_tokens_computed"] for worker in cluster.workers()] == [0, 20]


def test_what_no_ctx_can_hold_is_prefilled_by_gen_and_so_is_its_resumption(tiny, tiny_plain, traps):
    long_answer = {"prompt": ids(20, 8), "max_tokens": 100, "ignore_eos": True}
    with Cluster(tiny, {"context_servers": {"max_seq_len": 32}}, traps.env) as cluster:
        assert ask(cluster, ids(32, 9)) == ask(tiny_plain, ids(32, 9))
        assert [worker["prompt_tokens_computed"] for worker in cluster.workers()] == [0, 32]

        traps.set("gen", 80)
        chunks = stream(cluster, **long_answer)
        first = next(chunks)
        os.kill(traps.sprung("gen"), signal.SIGKILL)
        assert fold([first, *chunks]) == ask(tiny_plain, **long_answer)
        ctx, gen = (worker["prompt_tokens_computed"] for worker in cluster.workers())
        assert ctx == 20 and gen > 32


async def test_gen_itself_reports_the_cached_tokens_that_ctx_counted(peer, split):
    prompt = ids(17, 10)
    earlier = toy_job(prompt, 1, "earlier")  # so ctx has it cached, and gen does not
    await peer.router.write(PrefillRequest(submit=PrefillRequest.Submit(job=earlier, choices=[Choice()])))
    await peer.first_token()
    await peer.submit(prompt)
    submit = DecodeRequest.Submit(
        job=toy_job(prompt, 5, peer.name, eos=False), choices=[Choice()], ctx_address=split.worker("ctx-0")["address"]
    )
    async with dial(split.worker("gen-0")["address"]) as channel:
        call, updates = GenerationServiceStub(channel).Decode(), []
        await call.write(DecodeRequest(submit=submit))
        while not (updates and updates[-1].finish_reason):
            updates += (await call.read()).updates
    assert {update.usage.cached_tokens for update in updates if update.tokens} == {16}
