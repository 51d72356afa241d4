"""A handoff moves just what each kind of cache keeps: the window alone, the latent alone, one state."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import grpc
import numpy as np
import pytest

from kvbaton.net.rpc import dial
from kvbaton.v1.handoff_pb2 import TakeRequest
from kvbaton.v1.transfer_pb2 import ReadRequest
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub
from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, next_turn, total
from support.cluster import PATIENCE_S, Cluster, wait_until
from support.drafts import ngram
from support.families import WINDOW, write_example
from support.family_runs import job, run_jobs
from support.peer import Peer
from support.telemetry import Metrics

B = 8
SMALL_STEPS = {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": B}}
# Of the examples in `support.families`, for one layer.
KV = 2 * 2 * 32 * 2  # K and V of two heads, in bf16
WIDE_KV = 2 * 1 * 48 * 2  # Gemma 4's full layers have one wider head
LATENT = (48 + 16) * 2
STATE = (8 * 32 * 16 + 3 * (2 * 4 * 32 + 8 * 16)) * 4  # eight value heads, and the convolution's last three inputs


def moved(cluster, prompt, **fields):
    """The reply, and the bytes that gen pulled for it."""
    before = total(cluster, "kv_bytes_received")
    reply = ask(cluster, prompt, ignore_eos=True, **fields)
    return reply, total(cluster, "kv_bytes_received") - before


def alone(model, prompt, max_tokens=8, logit_bias=()):
    """The tokens that one plain worker gives, from cold, as `ask` asks by default."""
    plain = job(prompt, seed=0, max_tokens=max_tokens)
    plain.sampling.logit_bias.update(logit_bias)
    (tokens,), _ = run_jobs(model, [[plain]])
    return tokens


def assert_same_bits(choice, tokens):
    assert np.float32(choice.logprobs).tolist() == [token.logprob for token in tokens]


def assert_ctx_reads_the_answer(cluster, model):
    turn = next_turn(cluster, ids(20, "next turn"), 30)
    reply = ask(cluster, turn, ignore_eos=True)
    assert reply.cached == 20 + 29
    assert_same_bits(reply.choices[0], alone(model, turn))


@asynccontextmanager
async def lease(cluster, prompt):
    """Has ctx prefill the prompt, and claims it in gen's place."""
    peer = Peer()
    await peer.open(cluster.worker("ctx-0")["address"], "claimed by the test")
    async with peer.channel:
        await peer.submit(prompt)
        await peer.claim()
        yield peer, (await peer.read_to_handoff())[0].offer


async def is_lent(source):
    request = ReadRequest(
        incarnation=source.incarnation, lease=source.lease, offsets=source.lease.offsets[:1], lengths=[1]
    )
    async with dial(source.address) as sidecar:
        try:
            return bool((await TransferServiceStub(sidecar).Read(request).read()).data)
        except grpc.aio.AioRpcError as error:
            assert "the lease has ended" in error.details()
            return False


@pytest.mark.parametrize(
    ("family", "full", "windowed", "style"),
    [
        ("mistral", 0, 3 * KV, "generation_first"),
        ("gpt_oss", KV, 2 * KV, "context_first"),
        ("gemma4_text", 2 * WIDE_KV, 2 * KV, "generation_first"),  # its last two layers borrow their KV
    ],
)
def test_only_the_window_moves(tmp_path, family, full, windowed, style):
    model = write_example(tmp_path, family)
    with Cluster(model, SMALL_STEPS | {"schedule_style": style}) as cluster:
        for length in (WINDOW - 1, 40, 400):
            reply, size = moved(cluster, ids(length, length))
            in_window = length - max(0, length + 1 - WINDOW) // B * B  # from the start of the window's first block
            assert size == full * length + windowed * in_window
        assert_same_bits(reply.choices[0], alone(model, ids(400, 400)))
        assert_ctx_reads_the_answer(cluster, model)
        assert_handed_off(cluster)


async def test_the_latent_moves_once_to_each_gen_rank_and_every_ctx_rank_lets_go(tmp_path):
    model, prompt = write_example(tmp_path, "deepseek_v3"), ids(43, "latent")
    sizes = {"context_servers": {"tensor_parallel_size": 4}, "generation_servers": {"tensor_parallel_size": 2}}
    with Cluster(model, SMALL_STEPS | sizes | {"schedule_style": "generation_first"}) as cluster:
        reply, size = moved(cluster, prompt)
        assert size == 2 * len(prompt) * 3 * LATENT
        assert_same_bits(reply.choices[0], alone(model, prompt))
        assert_ctx_reads_the_answer(cluster, model)
        assert_handed_off(cluster)

        async with lease(cluster, prompt) as (peer, offer):
            sources = [offer.sidecar, *(rank.sidecar for rank in offer.other_ranks)]
            assert [await is_lent(source) for source in sources] == [True] * 4
            await peer.gen.write(TakeRequest(release={}))
            async with asyncio.timeout(PATIENCE_S):
                while any([await is_lent(source) for source in sources]):
                    await asyncio.sleep(0.01)
            cluster.wait_clean()


@pytest.mark.parametrize(
    ("ctx", "gen", "style"),
    [
        ({"pipeline_parallel_size": 2}, {"tensor_parallel_size": 2} | ngram(), "generation_first"),
        ({"tensor_parallel_size": 2} | ngram(), {"pipeline_parallel_size": 2} | ngram(), "context_first"),
    ],
    ids=["PP2 to TP2", "TP2 to PP2"],
)
async def test_one_state_moves_and_the_next_turn_resumes_from_a_snapshot(tmp_path, ctx, gen, style):
    model, fields = write_example(tmp_path, "qwen3_5_text"), {"max_tokens": 24, "logit_bias": FOUR_LETTERS}
    roles = {"context_servers": ctx, "generation_servers": gen, "schedule_style": style, "max_batch_size": 4}
    with Cluster(model, SMALL_STEPS | roles) as cluster:
        for length in (24, 240):
            prompt = ids(length, length)
            reply, size = moved(cluster, prompt, n=2, **fields)
            assert size == length * KV + 2 * STATE  # for both choices together
            assert 0 < reply.accepted < reply.proposed
            tokens = alone(model, prompt, **fields)
            for choice in reply.choices:
                assert_same_bits(choice, tokens)

        # One template repeats the answer, whose last state is on gen, and another rewrites its opening.
        for turn, cached in [(prompt + [token.id for token in tokens], 263), (prompt[:-2] + ids(9, "turn"), 232)]:
            reply, _ = moved(cluster, turn)
            assert reply.cached == cached
            assert_same_bits(reply.choices[0], alone(model, turn))
        assert_handed_off(cluster)

        async with lease(cluster, ids(5 * B, "leased")):
            wait_until(lambda: Metrics(cluster.url)("kv_blocks_in_use", role="ctx") == 5 + 1)
            metrics = partial(Metrics(cluster.url), role="ctx")
            states = metrics("kv_blocks") - 16384 // B
            assert metrics("kv_pool_usage_ratio") == 1 / states  # they would run out first


def test_a_sequence_may_be_far_longer_than_the_pool(tmp_path):
    model, prompt = write_example(tmp_path, "mistral"), ids(300, "long")
    fields = {"max_tokens": 200, "ignore_eos": True}
    with Cluster(model, SMALL_STEPS | {"kv_cache_config": {"tokens_per_block": B, "max_tokens": 128}}) as small:
        reply = ask(small, prompt, **fields)
        assert_handed_off(small)
        assert total(small, "preemptions") == 0
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as plain:
        assert reply == ask(plain, prompt, **fields)
