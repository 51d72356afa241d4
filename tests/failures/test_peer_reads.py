"""A peer that fails in the middle of a read, and a drain that moves its answers, with the KV on its way over TCP."""

from contextlib import ExitStack

import pytest

from support.answers import ask, ids, next_turn
from support.cluster import PATIENCE_S, wait_until
from support.traps import frozen

B = 16
LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.mark.parametrize(
    ("fault", "victim"),
    [("kill", "gen-0"), ("kill", "gen-0 sidecar"), ("freeze", "gen-0"), ("freeze", "gen-0 sidecar")],
)
def test_the_source_fails_in_the_middle_of_a_read(pair, tiny_plain, background, fresh, fault, victim):
    turn = next_turn(pair, fresh(20), 40)
    pair.wait_clean()
    before = pair.worker("ctx-0")
    with ExitStack() as still_frozen:
        with ExitStack() as stalled:
            (still_frozen if (fault, victim) == ("freeze", "gen-0 sidecar") else stalled).enter_context(
                frozen(pair.pid("gen-0 sidecar"))
            )
            reply = background(ask, pair, turn, max_tokens=1)  # which needs no gen
            wait_until(lambda: pair.worker("gen-0")["blocks_in_use"], "gen to lend its blocks")
            if fault == "kill":
                pair.kill(victim)
            elif victim == "gen-0":
                still_frozen.enter_context(frozen(pair.pid(victim)))
        assert reply.result(PATIENCE_S) == ask(tiny_plain, turn, max_tokens=1)
    after = pair.worker("ctx-0")
    assert reply.result().cached == 20
    assert after["prompt_tokens_computed"] - before["prompt_tokens_computed"] == len(turn) - 20
    assert after["fetches_failed"] == before["fetches_failed"] + 1
    if fault == "freeze":
        pair.wait_clean()
        pair.kill("gen-0")  # ctx would leave this incarnation alone for a while


def test_a_drain_moves_an_answer_with_its_kv(pair, traps, tiny_plain, fresh):
    fields = LONG | {"max_tokens": 200, "temperature": 1, "seed": 3, "repetition_penalty": 1.2}
    prompt, old = fresh(3 * B) + ids(5, "drain"), pair.processes["gen-0"].popen
    _, finish = traps.catch_stream(pair, prompt, **fields)
    pair.start("gen-1", kv_cache_config={"max_tokens": 512, "tokens_per_block": 8})
    pair.wait_up("gen-1")
    computed = pair.worker("ctx-0")["prompt_tokens_computed"]
    old.terminate()
    pair.wait_for("gen-0", state="draining")
    traps.release()
    reply = finish()
    assert (reply, reply.cached) == (ask(tiny_plain, prompt, **fields), 0)
    assert old.wait(PATIENCE_S) == 0
    new = pair.worker("gen-1")
    assert new["tokens_fetched"] + new["tokens_generated"] == len(prompt) + 200 - 1
    assert (new["prompt_tokens_computed"], pair.worker("ctx-0")["prompt_tokens_computed"]) == (0, computed)
