"""Workers and routers come and go, each started by hand."""

import asyncio
import json
import shutil

from kvbaton.v1.job_pb2 import Choice, Job
from kvbaton_router.workers.link import GenLink
from support.answers import ask, body, fold, mixed_requests, one_by_one, stream, together, total
from support.checkpoints import make_checkpoint
from support.cluster import PATIENCE_S, Cluster, wait_until
from support.traps import grpc_health, under_load

LONG = {"max_tokens": 40, "ignore_eos": True}


def health(router):
    """Readiness and liveness, by HTTP and then by gRPC."""
    http = [router.http.get(path).status_code for path in ("/health", "/health/live")]
    return [*http, grpc_health(router.grpc_address), grpc_health(router.grpc_address, "liveness")]


def test_with_no_ctx_gen_prefills(pair, tiny_plain, fresh):
    address, computed = pair.addresses["ctx-0"], total(pair, "prompt_tokens_computed")
    pair.kill("ctx-0 sidecar")
    pair.wait_for("ctx-0", state="down", detail="sidecar")
    assert (grpc_health(address), grpc_health(address, "liveness")) == ("NOT_SERVING", "SERVING")
    assert health(pair) == [200, 200, "SERVING", "SERVING"]
    assert ask(pair, fresh(50)) == ask(tiny_plain, fresh(50))
    assert total(pair, "prompt_tokens_computed") == computed + 50


def test_with_no_gen_a_request_waits_for_one_and_then_gets_503(pair, traps, tiny_plain, background, fresh):
    with pair.another_router(worker_wait_ms=500) as hasty:
        pair.wait_up("gen-0", hasty)
        traps.set("gen", 30)
        with hasty.http.stream("POST", "/v1/completions", json=body(fresh(20, "cut"), stream=True, **LONG)) as cut:
            traps.sprung("gen")
            pair.kill("gen-0")
            *_, last, done = filter(None, cut.iter_lines())
        assert "no gen worker" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"

        patient = background(ask, pair, fresh(20))
        response = hasty.http.post("/v1/completions", json=body(fresh(20), stream=True))
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "0.5 seconds" in response.json()["error"]["message"]
        assert health(hasty) == [503, 200, "NOT_SERVING", "SERVING"]
    assert not patient.done()
    pair.start_worker("gen-0")
    assert patient.result(PATIENCE_S) == ask(tiny_plain, fresh(20))


def test_an_edit_of_the_config_adds_a_worker_and_lets_another_finish(pair, traps, tiny_plain, fresh):
    def listing(name):
        return {"generation_servers": {"urls": [pair.addresses[name]]}}

    pair.start("gen-1")
    with pair.another_router(**listing("gen-0")) as router:
        router.wait_ready()
        _, finish = traps.catch_stream(router, fresh(20), **LONG)
        router.process.write_config(router.process.config | listing("gen-1"))
        wait_until(lambda: [worker["id"] for worker in router.workers()] == ["ctx-0", "gen-1"])
        router.wait_ready()
        assert ask(router, fresh(30, "new")) == ask(tiny_plain, fresh(30, "new"))
        decoded = router.worker("gen-1")["tokens_generated"]
        traps.release()
        assert finish() == ask(tiny_plain, fresh(20), **LONG)
        assert router.worker("gen-1")["tokens_generated"] == decoded > 0


def test_two_routers_share_the_workers_and_a_dead_one_frees_its_work(pair, traps, tiny_plain, background, fresh):
    requests = mixed_requests(8, seed=7)
    with pair.another_router() as other:
        pair.wait_up("gen-0", other)
        pair.wait_up("ctx-0", other)
        theirs = background(together, other, requests)
        assert together(pair, requests) == theirs.result(PATIENCE_S) == one_by_one(tiny_plain, requests)

        decoded = total(pair, "tokens_generated")
        _, _reader = traps.catch_stream(other, fresh(20), max_tokens=200, ignore_eos=True)
        leased = stream(other, fresh(240, "leased"))  # gen has no room for it
        next(leased)
        assert pair.worker("ctx-0")["blocks_in_use"]
        other.process.popen.kill()
        wait_until(lambda: not pair.worker("ctx-0")["blocks_in_use"] and not pair.worker("gen-0")["requests_waiting"])
    traps.release()
    pair.wait_clean()
    assert total(pair, "tokens_generated") - decoded < 199
    assert ask(pair, fresh(240)) == ask(tiny_plain, fresh(240))


def test_a_worker_with_another_tokenizer_is_not_used(pair, tiny, tiny_plain, tmp_path, fresh):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    pair.start("gen-1", folder)
    pair.wait_for("gen-1", state="down", detail="tokenizer")
    assert all(ask(pair, fresh(20, i)) == ask(tiny_plain, fresh(20, i)) for i in range(4))
    assert pair.worker("gen-1")["tokens_generated"] == 0


def test_while_the_weights_change_each_answer_is_wholly_old_or_wholly_new(pair, tiny_plain, tmp_path):
    new, requests = make_checkpoint(tmp_path, seed=1), mixed_requests(6, seed=8, max_tokens=30)
    with Cluster(new, {"context_servers": {"num_instances": 0}}) as new_plain:
        expected = {"old": one_by_one(tiny_plain, requests), "new": one_by_one(new_plain, requests)}
    seen = set()

    def work(number):
        chunks = list(stream(pair, **requests[number % 6]))
        [version] = [version for version in expected if expected[version][number % 6] == fold(chunks)]
        seen.update((version, chunk["system_fingerprint"]) for chunk in chunks)

    with under_load(work) as go_on:
        pair.start_sidecar("gen-1")
        for name in ("gen-1", "ctx-0", "gen-0"):
            pair.start_worker(name, new)
            pair.wait_up(name)
            go_on()
    assert len(seen) == len(dict(seen)) == len(set(dict(seen).values())) == 2
    assert pair.worker("gen-0")["kv_bytes_received"] > 0
    assert total(pair, "handoffs_failed") == 0


def test_an_answer_that_has_begun_is_not_continued_with_other_weights(pair, traps, tmp_path, fresh):
    pair.start("gen-1", make_checkpoint(tmp_path, seed=1))
    with pair.another_router(worker_wait_ms=500) as router:
        pair.wait_up("gen-0", router)
        pair.wait_up("gen-1", router)
        traps.set("gen", 30)
        with router.http.stream("POST", "/v1/completions", json=body(fresh(20), stream=True, **LONG)) as cut:
            [name] = [name for name in ("gen-0", "gen-1") if pair.pid(name) == traps.sprung("gen")]
            pair.kill(name)
            assert "no gen worker that can continue this answer" in cut.read().decode()
        assert ask(router, fresh(20)).completion_tokens


async def test_a_fault_in_the_router_while_it_reads_a_worker_reopens_the_stream(pair):
    lost = asyncio.Event()

    class Faulty:
        def on_update(self, link, update):
            raise RuntimeError("a bug")

        def on_lost(self, link, planned):
            lost.set()

    link = GenLink(0, pair.addresses["gen-0"], 300, lambda: None)
    running = asyncio.create_task(link.keep_open())
    await asyncio.to_thread(wait_until, lambda: link.ready)
    job = Job(id="job", prompt=[100], stop={"max_tokens": 1}, sampling={"top_p": 1, "repetition_penalty": 1})
    link.decode(Faulty(), job, [Choice()], "")
    await asyncio.wait_for(lost.wait(), 30)
    await asyncio.to_thread(wait_until, lambda: link.ready)
    running.cancel()
    await asyncio.wait([running])
