"""`kvbaton verify`: the same request must give the same bits, whatever else the cluster is doing."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from kvbaton.cli.coverage import Coverage
from kvbaton.net.http_client import Api
from kvbaton.setup_error import SetupError

_WORDS = ("the", "a", "river", "city", "runner", "night", "under", "slowly", "carried", "passed", "old", "and", "with")
_PROMPT_CHARACTERS = (24, 150, 700, 2800)  # from within one block to more than one prefill chunk
_SPECIAL_TOKENS = 8  # room for those that a tokenizer adds
_MORE_ROUNDS = 8  # extra rounds of probes, to reach the parts of the cluster that were missed
_LOOP_IDS = range(100, 116)  # any vocabulary has them
_LOOP_PROMPT_TOKENS = 96  # beyond those that gen would prefill itself
_LOOP_ANSWER_TOKENS = 8  # at least: a shorter answer may end at ctx, or leave no room for a draft


@dataclass(frozen=True)
class Probe:
    label: str
    request: dict[str, Any]


class Prober:
    def __init__(self, api: Api, max_tokens: int) -> None:
        model = api.model()
        self.model: str = model["id"]
        self._api, self._max_tokens = api, max_tokens
        self._context: int = model.get("max_model_len") or 2**31
        # No token is shorter than a character of these prompts, so this many always fit.
        self._room = self._context - max_tokens - _SPECIAL_TOKENS
        if self._room < _PROMPT_CHARACTERS[0]:
            raise SetupError(f"the context of {self._context} tokens is too short for --max-tokens {max_tokens}")
        self.coverage = Coverage(api)

    def text(self, characters: int, seeded: bool) -> Probe:
        prompt = _new_prompt(min(characters, self._room))
        return self._probe(f"{len(prompt)} characters", seeded, prompt=prompt, max_tokens=self._max_tokens)

    def loop(self, seeded: bool) -> Probe:
        """A probe made to exercise ctx, the transfer and the drafter.

        A logit bias keeps its answer to the prompt's few tokens, so that even prompt lookup finds a draft.
        """
        max_tokens = max(self._max_tokens, _LOOP_ANSWER_TOKENS)
        length = min(self.coverage.local_prefill + _LOOP_PROMPT_TOKENS, self._context - max_tokens)
        prompt, bias = random.choices(_LOOP_IDS, k=length), dict.fromkeys(_LOOP_IDS, 100)
        fields = {"prompt": prompt, "max_tokens": max_tokens, "logit_bias": bias, "always_draft": True}
        return self._probe(f"{length} token ids", seeded, **fields)

    def alone(self, probes: list[Probe]) -> list[list[str]]:
        return [self._ask(probe) for probe in probes]

    def together(self, probes: list[Probe]) -> list[list[str]]:
        """Sends the probes at once, in a random order, and returns their answers in the order given."""
        with ThreadPoolExecutor(len(probes)) as pool:
            pending = {i: pool.submit(self._ask, probes[i]) for i in random.sample(range(len(probes)), len(probes))}
            return [pending[i].result() for i in range(len(probes))]

    def _probe(self, label: str, seeded: bool, **fields: Any) -> Probe:
        sampling = {"temperature": 1.0, "top_p": 0.95, "seed": random.getrandbits(31)} if seeded else {"temperature": 0}
        request = {"model": self.model, "ignore_eos": True, "logprobs": 5, "always_split": True, **fields, **sampling}
        return Probe(f"{'seeded' if seeded else 'greedy'}, {label}", request)

    def _ask(self, probe: Probe) -> list[str]:
        answer = self._api.post("/v1/completions", probe.request)
        bits, usage = _bits(answer["choices"][0]), answer["usage"]
        if 2 * usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"]:
            self.coverage.cache_was_hit = True
        return bits


def verify(url: str, crowd: int, max_tokens: int) -> bool:
    api = Api(url)
    prober = Prober(api, max_tokens)
    print(f"Probing {prober.model} at {api.url}", flush=True)
    same = _warm_and_in_a_crowd(prober, crowd)

    coverage = prober.coverage
    for _ in range(_MORE_ROUNDS):
        if not same or coverage.faults() or not coverage.gaps():
            break
        probes = [prober.loop(seeded) for seeded in (False, True) for _ in range(len(coverage.workers) + 1)]
        with coverage.counted():
            same = _compare("for parts not yet crossed", probes, prober.together(probes), prober.alone(probes))

    if not same:
        print("The answers are NOT exact.")
    elif missed := coverage.faults() or coverage.gaps():
        print("NOT verified: no answer differed, but the probes did not cross every part.", *missed, sep="\n  ")
    else:
        print(f"Every token and every logprob bit is the same, across {coverage.summary()}.")
        return True
    return False


def _warm_and_in_a_crowd(prober: Prober, crowd: int) -> bool:
    # A prompt is uncached only once, so there are two sets: `early` is cached when sent with the crowd, and `late` is
    # not.
    kinds = [(size, seeded) for size in _PROMPT_CHARACTERS for seeded in (False, True)]
    early, late = ([prober.text(*kind) for kind in kinds] for _ in range(2))
    others = [prober.text(random.randint(24, 400), seeded=True) for _ in range(crowd)]

    with prober.coverage.counted():
        alone = prober.alone(early)
        same = _compare("alone and cold, then warm", early, alone, prober.alone(early))
    answers = prober.together(early + late + others)
    crowded = f"in a crowd of {len(answers)}"
    same &= _compare(f"alone, then {crowded}", early, alone, answers[: len(early)])
    cold = answers[len(early) : len(early + late)]
    return same & _compare(f"cold {crowded}, then alone", late, cold, prober.alone(late))


def _new_prompt(characters: int) -> str:
    """A prompt that begins with a random number, so that no cache holds it."""
    return f"{random.getrandbits(40)} {' '.join(random.choices(_WORDS, k=characters))}"[:characters]


def _bits(choice: dict[str, Any]) -> list[str]:
    """One line for each token, then the whole text. Different floats differ in JSON, so equal lines mean equal bits."""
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
