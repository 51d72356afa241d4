"""`kvbaton bench` against a real cluster, and against servers that stall or fail."""

import itertools
import json
import threading

import pytest
from typer.testing import CliRunner

from kvbaton.cli import app
from kvbaton.setup_error import SetupError
from support.cluster import run_kvbaton
from support.mock_server import mock_server

EVENTS = {"Content-Type": "text/event-stream"}
TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
WHOLE = (200, EVENTS, TOKEN + b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n')


def bench(url, *arguments):
    """Returns the JSON and the table."""
    done = CliRunner().invoke(app, ["bench", "--url", url, "--json=-", *map(str, arguments)], catch_exceptions=False)
    return json.loads(done.stdout), done.stderr


def after_warm_up(answer):
    """A server whose `answer(n, body)` is for the nth request that counts."""
    count = itertools.count(-1)
    return mock_server(lambda _, body: WHOLE if (n := next(count)) < 0 else answer(n, body))


def test_a_sweep_gives_a_table_json_and_a_plot(tiny_plain, tmp_path):
    load = ["--rate=20,40", "--requests=6", "--prompt-tokens=4-8", "--long-share=0.5", "--long-tokens=30"]
    files = ["--json", tmp_path / "run.json", "--plot", tmp_path / "run.svg"]
    done = run_kvbaton("bench", "--url", f"{tiny_plain.url}/v1", *load, "--output-tokens=5", *files)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[:2] == ["20/s", "40/s"]
    assert "6/6" in done.stderr
    for figures in json.loads((tmp_path / "run.json").read_text())["loads"]:
        assert (figures["failed"], figures["output_tokens"]) == (0, 30)
        assert figures["prompt_tokens"] >= 3 * 4 + 3 * 30
        assert 0 < figures["ttft_ms"]["p50"] <= figures["latency_ms"]["p50"]
    assert "Requests within the limits" in (tmp_path / "run.svg").read_text()


def test_a_prompts_file_goes_to_completions_and_refusals_are_counted(tiny_plain, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_bytes(f"\ufeffÉcris.\r\n\r\n{'long ' * 20000}\r\n".encode())
    load = ["--concurrency=2", "--requests=4", "--output-tokens=1"]
    report, table = bench(tiny_plain.url, "--endpoint=completions", "--prompts", file, *load)
    [figures] = report["loads"]
    assert (figures["failed"], figures["output_tokens"], figures["tpot_ms"]) == (2, 2, None)
    assert "At 2 at once, 2 failed: HTTP 400: " in table


@pytest.mark.parametrize(("load", "together"), [("--rate=1000", 6), ("--concurrency=3", 3)])
def test_only_a_closed_loop_waits_for_answers(load, together):
    barrier, inside, most = threading.Barrier(together), set(), []

    def answer(n, body):
        inside.add(n)
        most.append(len(inside))
        barrier.wait(30)
        inside.remove(n)
        return WHOLE

    with after_warm_up(answer) as url:
        report, table = bench(url, "--model=m", load, "--requests=6")
    assert (report["loads"][0]["failed"], max(most)) == (0, together)
    assert "The server sent no usage" in table


def test_each_way_to_fail_is_shown_with_its_cause():
    answers = [(429, {}, {"error": {"message": "[busy]"}}), (200, EVENTS, TOKEN), (307, {"Location": "/"}, b"")]
    answers += [(200, {"Content-Type": "application/json"}, {}), WHOLE]
    with after_warm_up(lambda n, _: answers[n]) as url:
        report, table = bench(url, "--model=m", "--concurrency=1", "--requests=5")
    assert report["loads"][0]["share_within_limits"] <= 0.2
    for cause in ("HTTP 429: [busy]", "the stream ended before", "HTTP 307: Temporary", "the answer was not streamed"):
        assert f"1 failed: {cause}" in table


def test_a_server_that_stalls_at_once_stops_the_run():
    over = threading.Event()
    with mock_server(lambda *_: over.wait(30) and WHOLE) as url:
        with pytest.raises(SetupError, match=r"a first request to .* failed: no whole answer in 0\.05 s"):
            bench(url, "--model=m", "--timeout=0.05")
        over.set()


def test_the_options_reach_the_request():
    bodies = []
    with after_warm_up(lambda _, body: bodies.append(body) or WHOLE) as url:
        bench(url, "--model=m", "--requests=1")
        bench(url, "--model=m", "--requests=1", "--natural-ends", "--temperature=1", '--extra-body={"top_p": 0.5}')
    fields = [[body.get(name) for name in ("model", "ignore_eos", "temperature", "top_p")] for body in bodies]
    assert (fields[0], fields[-1]) == (["m", True, 0, None], ["m", None, 1, 0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rate=1 --concurrency=1", "not both"),
        ("--rate=1,0", "--rate should be numbers above 0"),
        ("--rate=nan", "--rate should be numbers above 0"),
        ("--concurrency=1.5", "--concurrency should be whole numbers"),
        ("--prompt-tokens=9-3", "--prompt-tokens should be a length"),
        ("--prompts={0}/absent", "cannot read"),
        ("--prompts={0}/empty", "has no prompts"),
        ("--prompts={0}/empty --prompt-tokens=3", "not both"),
        ("--long-tokens=900", "need --long-share"),
        ("--long-share=30", "from 0 to 1"),
        ("--tpot-ms=0", "above 0"),
        ("--extra-body=[]", "a JSON object"),
        ('--extra-body={{"n":2}}', "cannot set n"),
        ('--extra-body={{"max_completion_tokens":2}}', "cannot set max_completion_tokens"),
        ("--plot={0}/run.txt", "should end in"),
        ("--plot={0}/absent/run.png", "cannot write"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(tmp_path, arguments, message):
    (tmp_path / "empty").write_text("\n")
    sent = []
    with mock_server(lambda _, body: sent.append(body) or WHOLE) as url, pytest.raises(SetupError, match=message):
        bench(url, "--model=m", *arguments.format(tmp_path).split())
    assert not sent
