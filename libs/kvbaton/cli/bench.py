"""The command line of `kvbaton bench`."""

import json
import math
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from kvbaton.cli.options import DEFAULT_URL
from kvbaton.runtime import process
from kvbaton.setup_error import SetupError

if TYPE_CHECKING:
    from kvbaton.bench.workload import Source
    from kvbaton.net.http_client import Api

N = TypeVar("N", int, float)

_PROMPT_TOKENS, _LONG_TOKENS = "128", "600-1000"
_OWN_FIELDS = ("messages", "prompt", "max_tokens", "max_completion_tokens", "stream", "n")


class Endpoint(StrEnum):
    chat = "chat"
    completions = "completions"


def bench(
    url: Annotated[str, Option(envvar="KVBATON_URL", help="Any OpenAI-compatible server.")] = DEFAULT_URL,
    model: Annotated[str | None, Option(metavar="NAME", help="The model's name.", show_default="the first")] = None,
    endpoint: Annotated[Endpoint, Option(help="Which API to call.")] = Endpoint.chat,
    rate: Annotated[
        list[str] | None, Option(metavar="R,...", help="Requests a second, at random times.", show_default="1")
    ] = None,
    concurrency: Annotated[
        list[str] | None, Option(metavar="N,...", help="Instead of a rate: keep this many requests in progress.")
    ] = None,
    requests: Annotated[int, Option(min=1, metavar="N", help="How many requests to send at each load.")] = 40,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One prompt a line, or JSONL with prompt, messages or turns.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, Option(metavar="N[-M]", help="The length of random prompts.", show_default=_PROMPT_TOKENS)
    ] = None,
    long_share: Annotated[float, Option(metavar="SHARE", help="The share of long prompts, from 0 to 1.")] = 0.0,
    long_prompts: Annotated[Path | None, Option(metavar="FILE", help="A file of the long prompts.")] = None,
    long_tokens: Annotated[
        str | None, Option(metavar="N[-M]", help="The length of random long prompts.", show_default=_LONG_TOKENS)
    ] = None,
    output_tokens: Annotated[str, Option(metavar="N[-M]", help="The length of each answer.")] = "128",
    natural_ends: Annotated[bool, Option("--natural-ends", help="Let the model end answers sooner.")] = False,
    allow_cache: Annotated[bool, Option("--allow-cache", help="Do not make each prompt unique.")] = False,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.0,
    extra_body: Annotated[str | None, Option(metavar="JSON", help="More fields for every request.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Fixes the lengths, the order and the times.")] = 0,
    ttft_ms: Annotated[float, Option(metavar="MS", help="The longest good wait for a first token.")] = 2000,
    tpot_ms: Annotated[float, Option(metavar="MS", help="The longest good mean time per token.")] = 50,
    pause_ms: Annotated[float, Option(metavar="MS", help="The longest good pause between tokens.")] = 200,
    share: Annotated[
        float, Option("--share", metavar="SHARE", help="The share of good requests that a rate needs.")
    ] = 0.9,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A request that takes longer fails.")] = 600,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the figures; - is stdout.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw a chart, as .png, .svg or .pdf.")] = None,
) -> None:
    """Measure a running server's speed.

    Reports latency, throughput and goodput. Goodput counts only the good requests, which stay within --ttft-ms,
    --tpot-ms and --pause-ms. Several rates or concurrencies, as in --rate 1,2,4, are run one after another.
    """
    from kvbaton.bench.figures import Limits
    from kvbaton.bench.load import Load, Server
    from kvbaton.bench.run import Reports, run
    from kvbaton.bench.workload import Lengths, Workload
    from kvbaton.net.http_client import Api

    if rate and concurrency:
        raise SetupError("give --rate or --concurrency, not both")
    if concurrency:
        loads = [Load(concurrency=width) for width in _numbers("--concurrency", concurrency, int)]
    else:
        loads = [Load(rate=each) for each in _numbers("--rate", rate or ["1"], float)]
    for option, value in {"ttft-ms": ttft_ms, "tpot-ms": tpot_ms, "pause-ms": pause_ms, "timeout": timeout}.items():
        if not 0 < value < math.inf:
            raise SetupError(f"--{option} should be a number above 0, not {value:g}")
    for option, value in {"long-share": long_share, "share": share}.items():
        if not 0 <= value <= 1:
            raise SetupError(f"--{option} should be from 0 to 1, not {value:g}")
    if (long_prompts or long_tokens) and not long_share:
        raise SetupError("long prompts need --long-share, such as 0.3")

    usual = _source("--prompts", prompts, "--prompt-tokens", prompt_tokens, _PROMPT_TOKENS)
    long = _source("--long-prompts", long_prompts, "--long-tokens", long_tokens, _LONG_TOKENS)
    output = Lengths.parse("--output-tokens", output_tokens)
    workload = Workload(usual, long, long_share, output, requests, seed, allow_cache)
    fields = {"temperature": temperature} | ({} if natural_ends else {"ignore_eos": True}) | _fields(extra_body)
    api = Api(url)
    server = Server(api, endpoint == Endpoint.chat, {"model": model or _first_model(api)} | fields, timeout)
    settings = {
        "url": server.url,
        "fields": server.fields,
        "prompts": prompts or str(usual),
        "long_prompts": long_prompts or str(long),
        "long_share": long_share,
        "output_tokens": str(output),
        "allow_cache": allow_cache,
        "seed": seed,
    }
    reports = Reports(json_file, plot, settings)
    reports.check()
    process.allow_more_sockets()
    run(server, workload, loads, Limits(ttft_ms, tpot_ms, pause_ms, share), reports)


def _numbers(option: str, given: list[str], kind: Callable[[str], N]) -> list[N]:
    text = ",".join(given)
    try:
        numbers = [kind(part) for part in text.split(",")]
        if all(0 < number < math.inf for number in numbers):
            return numbers
    except ValueError:
        pass
    whole = "whole " if kind is int else ""
    raise SetupError(f"{option} should be {whole}numbers above 0, such as 4 or 1,2,4, not {text!r}")


def _source(file_option: str, file: Path | None, option: str, lengths: str | None, default: str) -> "Source":
    from kvbaton.bench.workload import Lengths, read_source

    if file and lengths:
        raise SetupError(f"give {file_option} or {option}, not both")
    return read_source(file) if file else Lengths.parse(option, default if lengths is None else lengths)


def _fields(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise SetupError(f"""--extra-body should be a JSON object, such as '{{"top_p": 0.9}}', not {text!r}""")
    if own := [name for name in _OWN_FIELDS if name in fields]:
        raise SetupError(f"--extra-body cannot set {own[0]}, on which the measurement depends")
    return fields


def _first_model(api: "Api") -> str:
    try:
        return str(api.model()["id"])
    except (LookupError, TypeError):
        raise SetupError(f"{api.url}/v1/models names no model; give --model") from None
