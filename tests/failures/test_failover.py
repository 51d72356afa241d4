"""Under `kvbaton serve`, any process may die, freeze or hang at any moment, and no client can tell."""

import os
import re
import signal
from contextlib import ExitStack

import pytest

from support.answers import FOUR_LETTERS, ask, body, mixed_requests, one_by_one, total
from support.cluster import PATIENCE_S, Cluster, is_alive, wait_until
from support.dialects import each_dialect, events_in, user
from support.drafts import ngram, suffix_automaton
from support.trap_hooks import DEADLY, ENDLESS
from support.traps import frozen, grpc_health, under_load

SAMPLED = {"max_tokens": 40, "temperature": 1, "seed": 5, "frequency_penalty": 0.3, "ignore_eos": True}
STYLES = ["generation_first", "context_first"]
# What does not depend on the schedule is shown in one.
once = pytest.mark.parametrize("served", STYLES[1:], indirect=True)
twice = pytest.mark.parametrize("served", STYLES, indirect=True)


@pytest.fixture(scope="module")
def clusters(tiny, session_traps):
    running = {}
    with ExitStack() as stack:

        def get(style):
            drafter = ngram() if style == "context_first" else suffix_automaton()
            config = {
                "schedule_style": style,
                "freeze_timeout_ms": 3000,
                "max_num_tokens": 32,
                "generation_servers": {"num_instances": 2, "router": {"type": "round_robin"}} | drafter,
            }
            if style not in running:
                running[style] = stack.enter_context(Cluster(tiny, config, session_traps.env))
            return running[style]

        yield get


@pytest.fixture
def served(request, clusters, traps):
    cluster = clusters(request.param)
    yield cluster
    traps.release()
    cluster.wait_whole()
    cluster.wait_clean()
    assert "Traceback" not in re.sub(r"Traceback.*?a fault of the engine", "", cluster.log, flags=re.DOTALL)


def name_of(cluster, pid):
    [name] = [worker["id"] for worker in cluster.workers() if worker["pids"] == [pid]]
    return name


def wait_for_news(cluster, old_log, pattern):
    wait_until(lambda: re.search(pattern, cluster.log[len(old_log) :]), f"{pattern!r} in the log")


@twice
@pytest.mark.parametrize("victim", ["gen", "ctx", "gen sidecar", "ctx sidecar"])
@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_answers_outlive_a_fault_in_mid_stream_and_mid_prefill(
    served, traps, tiny_plain, background, fresh, victim, fault
):
    prompt, prompts = fresh(20), [fresh(100, "a"), fresh(100, "b")]  # one for each gen
    pid, finish = traps.catch_stream(served, prompt, **SAMPLED)
    traps.set("ctx", 64)
    prefilling = background(ask, served, prompts, **SAMPLED)
    traps.sprung("ctx")

    gen, log = name_of(served, pid), served.log
    process = served.child(victim.replace("gen", gen).replace("ctx", "ctx-0"))
    recomputed, failed = total(served, "prompt_tokens_computed"), total(served, "handoffs_failed")
    with frozen(served.pid), ExitStack() as stack:  # so that nothing is restarted before the answers are in
        process.kill() if fault == "killed" else stack.enter_context(frozen(process.pid))
        # A worker that its requests must leave stays in its trap, so they cannot end there.
        if victim == "gen":
            wait_for_news(served, log, f"lost {gen}")
            traps.release("ctx")
        elif victim == "gen sidecar":
            wait_for_news(served, log, f"{gen} +its sidecar")
            traps.release()
        else:
            traps.release("gen")
        streamed, prefilled = finish(), prefilling.result(PATIENCE_S)

    assert streamed == ask(tiny_plain, prompt, **SAMPLED)
    assert streamed.cached == 0
    assert prefilled == ask(tiny_plain, prompts, **SAMPLED)
    if victim == "gen sidecar":
        assert total(served, "handoffs_failed") == failed + 1
    elif victim != "gen":
        assert total(served, "prompt_tokens_computed") >= recomputed + 200


@twice
def test_gen_dies_in_the_middle_of_a_schema_with_drafts_and_several_choices(served, traps, tiny_plain, fresh):
    words = {"type": "array", "items": {"enum": ["abab", "abcd", "dada"]}, "minItems": 8, "maxItems": 8}
    schema = {"type": "object", "properties": {"words": words}, "required": ["words"], "additionalProperties": False}
    request = {"guided_json": schema, "logit_bias": FOUR_LETTERS, "max_tokens": 200, "n": 3, "temperature": 1}
    pid, finish = traps.catch_stream(served, fresh(20), seed=1, **request)
    os.kill(pid, signal.SIGKILL)
    reply = finish()
    assert reply == ask(tiny_plain, fresh(20), seed=1, **request)
    assert reply.accepted > 0


@once
def test_processed_logprobs_and_a_prompts_scores_outlive_a_gen_that_is_killed(served, traps, tiny_plain, fresh):
    request = SAMPLED | {"logprobs_mode": "processed_logprobs", "top_p": 0.9, "logit_bias": FOUR_LETTERS, "echo": True}
    pid, finish = traps.catch_stream(served, fresh(20), **request)
    os.kill(pid, signal.SIGKILL)
    assert finish() == ask(tiny_plain, fresh(20), **request)


@once
@each_dialect
def test_a_stream_of_any_api_outlives_a_gen_that_is_killed_in_the_middle_of_a_call(served, traps, tiny_plain, dialect):
    words = {"type": "array", "items": {"enum": ["abab", "abcd", "dada"]}, "minItems": 16, "maxItems": 16}
    schema = {"type": "object", "properties": {"words": words}, "required": ["words"], "additionalProperties": False}
    history, fields = (
        [user("Say it.")],
        {"tools": [("say", "Says", schema)], "force": "say", "temperature": 1, "seed": 2},
    )
    expected = dialect.ask(tiny_plain, history, **fields)

    traps.set("gen", expected.prompt_tokens + expected.output_tokens - 20)
    with served.http.stream("POST", dialect.path, json=dialect.body(history, **fields, stream=True)) as response:
        events, early = events_in(response.iter_lines()), []
        for event in events:
            early.append(event)
            if re.search("abab|abcd|dada", str(event)) and "enum" not in str(event):  # the arguments have begun
                break
        os.kill(traps.sprung("gen"), signal.SIGKILL)
        late = list(events)
    assert re.search("abab|abcd|dada", str(late[0:-3]))
    assert dialect.answer(dialect.fold([*early, *late])) == expected
    assert [name for name, _ in expected.calls] == ["say"]


@once
@each_dialect
def test_a_stream_of_any_api_is_open_while_its_prompt_is_prefilled(served, traps, tiny_plain, dialect):
    history, fields = [user("Once upon a time. " * 9)], {"max_tokens": 4, "temperature": 0}
    body = dialect.body(history, **fields, stream=True, cache_salt=dialect.path)
    traps.set("ctx", 32)
    with served.http.stream("POST", dialect.path, json=body) as response:  # from its 200 on, it gets keep-alives
        traps.sprung("ctx")
        traps.release()
        response.read()
    assert dialect.read(response) == dialect.ask(tiny_plain, history, **fields)


@once
@pytest.mark.parametrize(
    ("act", "cause"),
    [("hang", "its step loop has made no progress"), ("raise", "exit status"), ("break", "its passes fail")],
)
def test_a_worker_whose_step_loop_stops_is_replaced(served, traps, tiny_plain, fresh, act, cause):
    log, addresses = served.log, {worker["pids"][0]: worker["address"] for worker in served.workers()}
    with frozen(served.pid):
        pid, finish = traps.catch_stream(served, fresh(20), act, **SAMPLED)
        assert finish() == ask(tiny_plain, fresh(20), **SAMPLED)
        wait_until(lambda: grpc_health(addresses[pid]) != "SERVING")
        wait_until(lambda: grpc_health(addresses[pid], "liveness") != "SERVING")
    wait_for_news(served, log, f"gen-. ended: .*{cause}")
    served.wait_whole()
    assert grpc_health(addresses[pid]) == "SERVING"


@once
@pytest.mark.parametrize(
    ("first", "cause"), [(DEADLY, "exit status was 70"), (ENDLESS, "no progress")], ids=["dies", "hangs"]
)
def test_a_request_that_ends_workers_fails_alone_and_is_not_let_in_again(
    served, traps, tiny_plain, background, fresh, first, cause
):
    log, deadly = served.log, body([first, *fresh(9)])
    long = SAMPLED | {"max_tokens": 200}

    def held_by_gen():
        return sum(served.worker("gen-0")[f"requests_{now}"] for now in ("waiting", "running"))

    with frozen(served.pid):  # with one gen left, every request meets the deadly one
        served.child("gen-1").kill()
        served.wait_for("gen-1", state="down")
        _, finish = traps.catch_stream(served, fresh(20), **long)
        guilty = background(served.http.post, "/v1/completions", json=deadly)
        wait_until(lambda: held_by_gen() == 2)  # the oldest that has no token from gen is the first to be tried
        others = [background(ask, served, fresh(20, name), **long) for name in "abc"]
        wait_until(lambda: held_by_gen() == 5)
        traps.release()
        served.wait_for("gen-0", state="down")

    response = guilty.result(PATIENCE_S)
    assert response.status_code == 503
    assert "max_retries" in response.json()["error"]["message"]
    assert finish() == ask(tiny_plain, fresh(20), **long)
    for name, other in zip("abc", others, strict=True):
        assert other.result(PATIENCE_S) == ask(tiny_plain, fresh(20, name), **long)

    repeat = served.http.post("/v1/completions", json=deadly)
    assert (repeat.status_code, "is refused for" in repeat.text) == (503, True)
    served.wait_whole()
    assert len(re.findall(f"gen-. ended: .*{cause}", served.log[len(log) :])) == 3


@once
def test_children_that_stay_frozen_are_replaced(served, tiny_plain, fresh):
    victims = [served.child(name) for name in ("gen-0", "ctx-0 sidecar", "router")]
    for victim in victims:
        victim.suspend()
    wait_until(lambda: not any(map(is_alive, victims)))
    served.wait_whole()
    moved = total(served, "kv_bytes_received")
    assert ask(served, fresh(40)) == ask(tiny_plain, fresh(40))
    assert total(served, "kv_bytes_received") > moved


@pytest.mark.parametrize("served", STYLES[:1], indirect=True)
def test_restarting_every_worker_in_turn_under_load_fails_no_request(served, tiny_plain):
    requests = mixed_requests(12, seed=6, max_tokens=30)
    expected, log = one_by_one(tiny_plain, requests), served.log

    def work(number):
        assert ask(served, **requests[number % 12]) == expected[number % 12]

    with under_load(work) as go_on:
        for name in ("ctx-0", "gen-0", "gen-1"):
            worker = served.child(name)
            worker.terminate()
            wait_until(lambda worker=worker: not is_alive(worker))
            served.wait_whole()
            go_on()
    assert served.log[len(log) :].count("exit status was 0") == 3
