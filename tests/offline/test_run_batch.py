"""`kvbaton run-batch`: on a real cluster where the answers matter, and on a mock where the server must misbehave."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import groupby

import pytest

from kvbaton.cli import app
from kvbaton.offline.batch import sender
from kvbaton.setup_error import SetupError
from support.cluster import PATIENCE_S, Process, wait_until
from support.mock_server import mock_server
from support.private_clusters import forking

POOL = "--set=kv_cache_config.max_tokens=8192"


def request(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body or {"prompt": name}})


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["run-batch", "-i", self.input, "-o", self.output]

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def run(self, *arguments):
        app([str(argument) for argument in (*self.arguments, *arguments)], standalone_mode=False)
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_PAUSE_S", 0.001)
    return Files(tmp_path)


@contextmanager
def router(fault=lambda prompt: None, fingerprint=lambda prompt: "one"):
    """Yields its URL, and the prompts that it is sent. It echoes each, unless `fault` returns a status."""
    prompts = []

    def answer(http, body):
        if http.command == "GET":
            return fault(http.path) or 200, {}, {"data": [{"id": "mock"}]}
        if "X-Request-ID" in http.headers:
            prompts.append(body["prompt"])
        if status := fault(body["prompt"]):
            return status, {}, {"error": {"message": "no", "type": "server_error"}}
        echo = {"seed": body.get("seed"), "choices": [{"text": body["prompt"]}]}
        return 200, {}, {"system_fingerprint": fingerprint(body["prompt"]), **echo}

    with mock_server(answer) as url:
        yield url, prompts


def test_rows_are_the_same_bytes_on_any_cluster_and_after_any_cut(files, tiny, tiny_plain):
    from openai.types.chat import ChatCompletion

    sampled = {"max_tokens": 8, "temperature": 1, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    tool = {"name": "stop", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    forced = {
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    files.write(
        *(request(name, prompt="the river " * 40, logprobs=1, **sampled) for name in "ab"),
        request("seeded", prompt="Hello", seed=7, **sampled),
        request("chat", "/v1/chat/completions", **chat, **sampled),
        request("call", "/v1/chat/completions", **chat, **forced, max_tokens=200),
        request("response", "/v1/responses", input="Hello", max_output_tokens=16, temperature=1),
        request("refused", prompt="Hello", top_p=7),
    )
    with forking():
        a, b, seeded, chat, call, response, refused = files.run(tiny, "--max-num-seqs", 2, POOL)
    assert a["response"]["body"]["choices"] != b["response"]["body"]["choices"]
    direct = tiny_plain.http.post("/v1/completions", json={"prompt": "Hello", "seed": 7, **sampled}).json()
    assert seeded["response"]["body"]["choices"] == direct["choices"]
    assert ChatCompletion.model_validate(chat["response"]["body"]).usage.completion_tokens == 8
    assert call["response"]["body"]["choices"][0]["message"]["tool_calls"][0]["id"].startswith("call_")
    assert response["response"]["body"]["output"]
    assert (refused["response"]["status_code"], refused["error"]["line"]) == (400, 7)

    whole = files.output.read_bytes()
    for cut in (0, 9, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole)):
        files.output.write_bytes(whole[:cut])
        files.run("--url", tiny_plain.url)
        assert files.output.read_bytes() == whole


def test_a_killed_run_goes_on_and_a_live_one_keeps_its_file(files):
    names, released = [f"p{number}" for number in range(20)], threading.Event()
    files.write(*map(request, names))

    def hold_the_ninth(_):
        if len(prompts) > 8:
            released.wait(PATIENCE_S)

    with router(hold_the_ninth) as (url, prompts):
        with Process(*files.arguments, "--url", url, "--concurrency=1") as first:
            wait_until(lambda: len(prompts) == 9)
            with pytest.raises(SetupError, match="another run-batch is writing"):
                files.run("--url", url)
            first.popen.kill()
        released.set()
        assert [row["custom_id"] for row in files.run("--url", url)] == names
    assert Counter(prompts) == Counter([*names, prompts[8]])


def test_each_bad_line_has_its_row_and_can_be_corrected(files, capsys):
    bad = {
        '{"custom_id": "cut': "invalid_json_line",
        "[1]": "invalid_json_line",
        '{"a":' * 300 + "1" + "}" * 300: "invalid_json_line",
        request(""): "invalid_custom_id",
        request("good"): "duplicate_custom_id",
        request("url", "/v1/embeddings"): "invalid_url",
        request("get").replace("POST", "GET"): "invalid_method",
        request("stream", prompt="a", stream=True): "invalid_body",
    }
    files.write(request("good"), *bad)
    with files.input.open("ab") as file:
        file.write(request("latin").replace("latin", "é").encode("latin-1"))
    with router() as (url, prompts):
        good, *rows = files.run("--url", url)
        assert [(row["error"]["line"], row["error"]["code"]) for row in rows] == list(
            enumerate([*bad.values(), "invalid_json_line"], 2)
        )
        assert "Rows with an error: 9. The first is for line 2" in capsys.readouterr().err
        files.write(request("new"), request("good"))
        new, kept = files.run("--url", url)
    assert (new["error"], kept, prompts) == (None, good, ["good", "new"])


def test_a_batch_whose_every_line_failed_can_be_corrected(files):
    with router(lambda prompt: prompt == "wrong" and 404) as (url, _):
        files.write(request("a", prompt="wrong"), request("b", "/wrong"))
        assert all(row["error"] for row in files.run("--url", url))
        files.write(request("a"), request("b"))
        assert [row["error"] for row in files.run("--url", url)] == [None, None]


def test_a_server_that_restarts_with_another_model_ends_the_run(files, capsys):
    def restart_at_the_second(path_or_prompt):
        return path_or_prompt != "/health" and len(prompts) == 2 and 503

    files.write(request("a"), request("b"))
    with router(restart_at_the_second, lambda _: "one" if len(prompts) < 2 else "two") as (url, prompts):
        with pytest.raises(SetupError, match="system_fingerprint one, and now two"):
            files.run("--url", url, "--concurrency=1")
        assert len(files.output.read_bytes().splitlines()) == 1
        assert len(files.run("--url", url, "--mix-fingerprints")) == 2
    assert "2 different values of system_fingerprint" in capsys.readouterr().err


def test_a_file_reads_alike_however_it_was_saved(files):
    lines = [request("a", prompt="a", n=1, messages=[{"role": "user", "content": "a"}])]
    lines += [request("b", prompt="é\u2028\x85").replace("\\u2028", "\u2028").replace("\\u0085", "\x85")]
    files.write(*lines)
    with router() as (url, _):
        clean = files.run("--url", url)
        assert [row["error"] for row in clean] == [None, None]
        for form in ("\ufeff{}\r\n\ufeff{}\r\n", "{}\r{}", "\n {} \n\t\n{}\n\n"):
            files.output.unlink()
            files.input.write_bytes(form.format(*lines).encode())
            assert files.run("--url", url) == clean
        files.write(*(json.dumps(json.loads(line), sort_keys=True, separators=",:") for line in lines))
        assert files.run("--url", url) == clean
        files.input.write_text(lines[0], "utf-16")
        with pytest.raises(SetupError, match=r"in\.jsonl:1: the line is not UTF-8"):
            files.run("--url", url)


def test_requests_that_share_a_prefix_are_sent_together(files):
    files.write(*(request(str(number), prompt=f"{'abc'[number % 3] * 200}{number}") for number in range(12)))
    with router() as (url, prompts):
        files.run("--url", url, "--concurrency=1")
    assert sorted(letter for letter, _ in groupby(prompt[0] for prompt in prompts)) == ["a", "b", "c"]


def test_other_results_are_never_changed(files):
    def refused(reason, *arguments):
        before = files.output.read_bytes()
        with pytest.raises(SetupError, match=reason):
            files.run("--url", url, *arguments)
        assert files.output.read_bytes() == before

    files.write(request("a"))
    with router() as (url, _):
        [row] = files.run("--url", url)
        ours = files.output.read_text()
        refused("out.jsonl:1 is not a result", "--seed=1")
        refused("serves mock, not other", "other")
        refused("in.jsonl is the input", "-o", files.input)
        refused("has its own settings", "--max-model-len=8")
        files.write(request("a", prompt="edited"))
        refused("out.jsonl:1 is not a result")
        files.write(request("a"), request("b"))
        other = {"id": row["id"][:-4] + "0000", "custom_id": "other", "error": {"message": "no"}}
        others_error = json.dumps(row | other) + "\n"
        from_openai = json.dumps(row | {"id": "batch_req_123"})
        for content in ("notes", ours + "notes", ours + ours, from_openai, others_error, files.input.read_text()):
            files.output.write_text(content)
            refused("is not a result")
    files.output.write_text(ours)
    with router(fingerprint=lambda prompt: "two") as (url, _):
        refused("system_fingerprint one, and now two")
        assert files.run("--url", url, "--mix-fingerprints")[0] == row


def test_an_overload_is_waited_out_and_a_failure_is_tried_again_next_time(files):
    statuses = {"busy": [429] * 5, "restart": [503], "/health": [503] * 5, "fatal": [503] * 3, "bug": [500]}
    files.write(*map(request, ("busy", "restart", "fatal", "bug")))
    with router(lambda prompt: statuses.get(prompt) and statuses[prompt].pop()) as (url, _):
        assert [row["response"]["status_code"] for row in files.run("--url", url)] == [200, 200, 503, 500]
        assert [row["error"] for row in files.run("--url", url)] == [None] * 4


def test_a_server_that_stays_down_ends_the_run_and_gives_no_row(files, monkeypatch):
    monkeypatch.setattr(sender, "_OUTAGE_S", 0.01)
    files.write(request("a"))
    with router(lambda prompt: prompt != "/v1/models" and 503) as (url, _), pytest.raises(SetupError, match="down"):
        files.run("--url", url)
    assert not files.output.read_bytes()
