"""A fault inside the engine ends the request that caused it. The step loop, and everyone else, carry on."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from support.answers import FOUR_LETTERS, ask, body, ids, mixed_requests, one_by_one, together, total
from support.cluster import Cluster, wait_until
from support.trap_hooks import BRITTLE

POISON = 60  # a token whose embedding is NaN


@pytest.fixture(scope="module")
def poisoned(tiny, session_traps, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("poisoned") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with Cluster(folder, {"schedule_style": "generation_first", "max_num_tokens": 32}, session_traps.env) as cluster:
        yield cluster


FAULTS = {
    "on ctx": body([*ids(40, 0), POISON]),
    "on gen": body(ids(5, 0), logit_bias={POISON: 100}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_its_batch_mates_and_successors_are_unharmed(poisoned, tiny_plain, fault):
    requests = [request | {"logit_bias": {POISON: -100}} for request in mixed_requests(8, seed=2, max_tokens=60)]
    pids = [worker["pids"] for worker in poisoned.workers()]
    with ThreadPoolExecutor() as threads:
        others = threads.submit(together, poisoned, requests)
        failures = [poisoned.http.post("/v1/completions", json=FAULTS[fault]) for _ in range(3)]

    assert {response.status_code for response in failures} == {500}
    assert "not finite" in failures[0].json()["error"]["message"]
    assert others.result() == one_by_one(tiny_plain, requests)
    assert ask(poisoned, ids(40, 0)) == ask(tiny_plain, ids(40, 0))
    assert poisoned.http.get("/health").status_code == 200
    assert [worker["pids"] for worker in poisoned.workers()] == pids
    poisoned.wait_clean()


def test_a_pass_that_raises_is_run_again_without_the_request_that_broke_it(poisoned, traps, tiny_plain):
    mate = {"prompt": ids(20, "mate"), "max_tokens": 30, "logit_bias": FOUR_LETTERS}
    pids = [worker["pids"] for worker in poisoned.workers()]
    _, finish = traps.catch_stream(poisoned, **mate)
    with ThreadPoolExecutor() as threads:
        request = body([BRITTLE], logit_bias={BRITTLE: 100})
        guilty = threads.submit(poisoned.http.post, "/v1/completions", json=request)
        wait_until(lambda: total(poisoned, "requests_running") == 2)
        traps.release()

    assert guilty.result().status_code == 500
    assert "a brittle token, in a pass of 2" in poisoned.log
    assert finish() == ask(tiny_plain, **mate)
    assert [worker["pids"] for worker in poisoned.workers()] == pids
    poisoned.wait_clean()
