"""`kvbaton verify`: the same request must give the same bits, whatever else the cluster is doing."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from kvbaton.cli.api import Api
from kvbaton.setup_error import SetupError

_WORDS = ("the", "a", "river", "city", "runner", "night", "under", "slowly", "carried", "passed", "old", "and", "with")
_PROMPT_CHARACTERS = (24, 150, 700, 2800)  # from within one block to more than one prefill chunk
_SPECIAL_TOKENS = 8  # room for those that a tokenizer adds


@dataclass(frozen=True)
class Probe:
    label: str
    request: dict[str, Any]


def verify(url: str, crowd: int, max_tokens: int) -> bool:
    api = Api(url)
    model = api.model()
    # No token is shorter than a character of these prompts, so this many always fit.
    room = (model.get("max_model_len") or 2**31) - max_tokens - _SPECIAL_TOKENS
    if room < _PROMPT_CHARACTERS[0]:
        raise SetupError(f"the context of {model['max_model_len']} tokens is too short for --max-tokens {max_tokens}")

    def probe(characters: int, seeded: bool) -> Probe:
        sampling = {"temperature": 1.0, "top_p": 0.95, "seed": random.getrandbits(31)} if seeded else {"temperature": 0}
        prompt = _new_prompt(min(characters, room))
        request = {"model": model["id"], "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 5}
        return Probe(f"{'seeded' if seeded else 'greedy'}, {len(prompt)} characters", request | sampling)

    def ask(probe: Probe) -> list[str]:
        return _bits(api.post("/v1/completions", probe.request)["choices"][0])

    # A prompt is cold only once, so one set meets the crowd warm and the other meets it cold.
    early, late = ([probe(size, seeded) for size in _PROMPT_CHARACTERS for seeded in (False, True)] for _ in range(2))
    others = [probe(random.randint(24, 400), seeded=True) for _ in range(crowd)]
    print(f"Probing {model['id']} at {api.url}", flush=True)

    alone = [ask(probe) for probe in early]
    same = _compare("alone and cold, then warm", early, alone, [ask(probe) for probe in early])
    with ThreadPoolExecutor(len(early + late + others)) as pool:
        order = random.sample(early + late + others, k=len(early + late + others))
        pending = {id(probe): pool.submit(ask, probe) for probe in order}
        answers = {key: answer.result() for key, answer in pending.items()}
    crowded = f"in a crowd of {len(order)}"
    same &= _compare(f"alone, then {crowded}", early, alone, [answers[id(probe)] for probe in early])
    cold = [answers[id(probe)] for probe in late]
    same &= _compare(f"cold {crowded}, then alone", late, cold, [ask(probe) for probe in late])
    print("Every token and every logprob bit is the same." if same else "The answers are NOT exact.")
    return same


def _new_prompt(characters: int) -> str:
    """Begins with a random number, so that no cache holds it."""
    return f"{random.getrandbits(40)} {' '.join(random.choices(_WORDS, k=characters))}"[:characters]


def _bits(choice: dict[str, Any]) -> list[str]:
    """One line for each token, then the whole text. JSON spells each float so that no two share a spelling."""
    scores = choice.get("logprobs")
    if not scores or not scores.get("tokens"):
        raise SetupError("the server sent no logprobs, so there are no bits to compare")
    rows = zip_longest(scores["tokens"], scores["token_logprobs"], scores.get("top_logprobs") or [])
    return [json.dumps(row, sort_keys=True) for row in (*rows, (choice["text"], choice["finish_reason"]))]


def _compare(title: str, probes: list[Probe], firsts: list[list[str]], seconds: list[list[str]]) -> bool:
    differing = [(probe, a, b) for probe, a, b in zip(probes, firsts, seconds, strict=True) if a != b]
    print(f"  {title}: {len(differing)} of {len(probes)} probes differ", flush=True)
    for probe, first, second in differing:
        index, was, now = next((i, a, b) for i, (a, b) in enumerate(zip_longest(first, second)) if a != b)
        print(f"    {probe.label}, at token {index}:\n      {was}\n      {now}")
    return not differing
