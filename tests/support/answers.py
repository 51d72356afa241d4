"""Requests, and answers in a form that is equal only if every bit is."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle

from kvbaton.client import Client
from support.tiny_tokenizer import VOCAB_SIZE

# With this bias a random model writes in four letters (a, b, c, d), so its text repeats and can be matched.
LETTERS = {81: "a", 82: "b", 83: "c", 84: "d"}
FOUR_LETTERS = dict.fromkeys(LETTERS, 60)


@dataclass(frozen=True)
class Said:
    text: str
    tokens: list
    logprobs: list
    top_logprobs: list
    finish_reason: str


@dataclass(frozen=True)
class Reply:
    choices: list
    prompt_tokens: int
    completion_tokens: int
    # These say how the answer was reached, and may differ.
    cached: int = field(compare=False)
    proposed: int = field(compare=False)
    accepted: int = field(compare=False)

    @property
    def text(self):
        return self.choices[0].text

    @property
    def finish_reason(self):
        return self.choices[0].finish_reason


_COLD_START = 700  # from here up, tokens are kept for `cold_ids` to begin with
_cold_starts = cycle(range(_COLD_START, VOCAB_SIZE))


def ids(length, seed):
    """A prompt of token ids. Two seeds share no block, though one pair in 600 begins with the same token."""
    rng = random.Random(seed)
    return [rng.randrange(100, _COLD_START) for _ in range(length)]


def cold_ids(length, seed):
    """A prompt of which no token is cached: none from `ids` begins as it does, nor any of the last 299 from here."""
    return [next(_cold_starts), *ids(length - 1, seed)]


def body(prompt, **fields):
    return {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 2} | fields


def ask(router, prompt, **fields):
    """One completion, streamed if `stream` is among the fields."""
    if fields.get("stream"):
        return fold(stream(router, prompt, **fields))
    response = router.http.post("/v1/completions", json=body(prompt, **fields))
    assert response.status_code == 200, response.text
    return fold([response.json()])


def stream(router, prompt, **fields):
    """Yields a streamed completion's chunks. Closing it hangs up."""
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    with router.http.stream("POST", "/v1/completions", json=body(prompt, **fields)) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                assert "error" not in chunk, chunk
                yield chunk


def fold(chunks):
    chunks, parts = list(chunks), {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            parts.setdefault(choice["index"], []).append(choice)
    usage = chunks[-1]["usage"]
    drafts = usage["completion_tokens_details"]
    return Reply(
        [_said(parts[index]) for index in sorted(parts)],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        drafts["draft_tokens_proposed"],
        drafts["draft_tokens_accepted"],
    )


def _said(parts):
    def joined(key):
        return [item for part in parts for item in (part.get("logprobs") or {}).get(key) or ()]

    (finish_reason,) = [part["finish_reason"] for part in parts if part["finish_reason"]]
    text = "".join(part["text"] for part in parts)
    return Said(text, joined("tokens"), joined("token_logprobs"), joined("top_logprobs"), finish_reason)


def next_turn(router, prompt, answer_tokens, question=5):
    """Asks for an answer of so many tokens. Returns the prompt, the answer and a new question, as token ids."""
    with Client(router.grpc_address) as client:
        answer = client.generate(tokens=prompt, max_tokens=answer_tokens, temperature=0, ignore_eos=True)
    return [*prompt, *answer.choices[0].token_ids, *ids(question, len(prompt))]


def one_by_one(router, requests):
    return [ask(router, **request) for request in requests]


def together(router, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(lambda request: ask(router, **request), requests))


def mixed_requests(count, seed, max_tokens=12, longest=90):
    """Greedy and seeded, with every sampling control, over prompts of which some share a prefix."""
    rng, shared = random.Random(seed), ids(longest // 2, f"shared {seed}")
    styles = [
        {},
        {"temperature": 0.8},
        {"temperature": 1.2, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
        {"temperature": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4},
    ]
    return [
        {
            "prompt": shared[: rng.randrange(len(shared)) * (i % 3 == 0)]
            + ids(rng.randint(1, longest // 2), f"{seed} {i}"),
            "seed": i,
            "max_tokens": rng.randint(max_tokens // 2, max_tokens),
            "stream": i % 5 == 0,
            **styles[i % len(styles)],
        }
        for i in range(count)
    ]


def total(router, counter, role="gen"):
    return sum(worker[counter] for worker in router.workers() if worker["role"] == role)


@contextmanager
def cut_short(router, tokens):
    """What is begun within must end, and free its blocks, before gen has decoded that many tokens."""
    decoded = total(router, "tokens_generated")
    yield
    router.wait_clean()
    assert total(router, "tokens_generated") - decoded < tokens


def assert_handed_off(router):
    """Silent recomputation would give the right answers too."""
    assert total(router, "kv_bytes_received") > 0
    assert total(router, "handoffs_failed") == 0
    if not total(router, "preemptions"):
        assert total(router, "prompt_tokens_computed") == 0
    router.wait_clean()
