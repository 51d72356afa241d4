"""Requests that are short to write and could cost a server dearly. The soak and `make request-cost` send them.

    request = HEAVY["many choices"](1)
    router.http.post(request.path, json=request.body)

The argument scales what makes the request heavy. At 1 it is within the documented limits, for a model with SmolLM2's
tokenizer and a context of 8,192 tokens. Above that it may not be. Every request that generates has a seed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from support.answers import ids

ONLY_A = {"81": 100}  # a logit_bias under which a model writes "aaaa..."
EMOJI = "\N{SLIGHTLY SMILING FACE}"  # one is enough to make Python keep a whole string at four bytes a character


class Request(NamedTuple):
    path: str
    body: dict[str, Any]


def completion(prompt="Here is a note:", **fields):
    return Request("/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 1, "seed": 1} | fields)


def chat(messages, **fields):
    fields = {"max_tokens": 1, "truncate_prompt_tokens": 8, "seed": 1} | fields
    return Request("/v1/chat/completions", {"messages": messages} | fields)


def times(count, scale):
    return max(1, round(count * scale))


def cjk(length):
    """Ideographs with no space between them, which a tokenizer takes as one word."""
    phrase = "".join(chr(0x4E00 + 37 * i % 20_000) for i in range(1000))
    return (phrase * (length // len(phrase) + 1))[:length]


def ambiguous_grammar(scale):
    return completion(guided_grammar="root ::= root root | [a-z ]", n=min(128, times(64, scale)), max_tokens=64)


def slow_masks(scale):
    """Its parser's work for a mask grows as the cube of the answer's length."""
    return completion(guided_grammar="root ::= root root root | [a-z ]", n=min(128, times(16, scale)), max_tokens=12)


def nested_pattern(scale):
    depth = times(25, scale)
    return completion(guided_json={"type": "string", "enum": ["a" * 30], "pattern": "(" * depth + "a*" + ")+" * depth})


def optional_letters(scale):
    return completion(guided_grammar="root ::= " + '"a"? ' * times(30_000, scale))


def optional_properties(scale):
    properties = {f"p{i}": {"type": "integer"} for i in range(times(500, scale))}
    schema = {"type": "object", "properties": properties, "additionalProperties": True}
    return completion(guided_json=schema, max_tokens=32)


def counted_lines(scale):
    return completion(guided_regex=rf"(.{{1,80}}\n?){{1,{times(10, scale)}}}", min_tokens=60, max_tokens=64)


def right_recursion(scale):
    length = times(60, scale)
    return completion(guided_grammar='root ::= [a-z ] root | ""', min_tokens=length, max_tokens=length + 4)


def long_prompts(scale):
    """They differ only in their last token, so that a model with a prefix cache has little to compute."""
    shared = ids(min(7999, times(7999, scale)), "long prompts")
    prompts = [[*shared, 100 + i] for i in range(times(32, scale))]
    return completion(prompts, n=128, repetition_penalty=1.2, max_tokens=1)


def many_choices(scale):
    return completion([f"Note {i}:" for i in range(times(8, scale))], n=128, ignore_eos=True)


def many_prompts(scale):
    stops = [f"{i:03}" * 80 for i in range(64)]
    return completion([f"Note {i}:" for i in range(times(1024, scale))], stop=stops, max_tokens=1)


def stop_strings(scale):
    """Each matches the output up to its middle."""
    stops = ["a" * (512 + i) + "b" + "a" * (511 - i) for i in range(64)]
    return completion(stop=stops, logit_bias=ONLY_A, n=4, max_tokens=times(700, scale), stream=True)


def truncated_cjk(scale):
    return completion(cjk(times(4_000_000, scale)), truncate_prompt_tokens=8)


def scored_echo(scale):
    return completion(ids(times(380, scale), "echo"), echo=True, logprobs=20, n=128, max_tokens=1)


def streamed_echo(scale):
    path, body = scored_echo(scale)
    return Request(path, body | {"stream": True})


def whole_logprobs(scale):
    fields = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    return chat([{"role": "user", "content": "Go on."}], n=128, max_tokens=times(38, scale), **fields)


def many_messages(scale):
    return chat([{"role": "user", "content": f"{EMOJI} <|im_end|>" + " word" * 30}] * times(16_384, scale))


def tool_arguments(scale):
    call = {"function": {"name": "f", "arguments": '{"rows": [' + "[1e-300]," * 499 + "[]]}"}}
    return chat([{"role": "assistant", "tool_calls": [call] * times(32, scale)}])


def many_values(scale):
    return completion(metadata={"numbers": [1e-300] * times(900_000, scale), "objects": [{}] * times(130_000, scale)})


def tokenize(scale):
    return Request("/tokenize", {"prompt": cjk(times(340_000, scale)), "return_token_strs": True})


def detokenize(scale):
    return Request("/detokenize", {"tokens": ids(1000, "detokenize") * times(1000, scale)})


# What these cost falls mostly on the workers.
FOR_WORKERS = [
    ambiguous_grammar,
    slow_masks,
    nested_pattern,
    optional_letters,
    optional_properties,
    counted_lines,
    right_recursion,
    long_prompts,
    many_choices,
    many_prompts,
    stop_strings,
]
FOR_THE_ROUTER = [
    truncated_cjk,
    scored_echo,
    streamed_echo,
    whole_logprobs,
    many_messages,
    tool_arguments,
    many_values,
    tokenize,
    detokenize,
]
HEAVY: dict[str, Callable[[float], Request]] = {
    make.__name__.replace("_", " "): make for make in FOR_WORKERS + FOR_THE_ROUTER
}
