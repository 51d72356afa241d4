"""Turns a validated request into a Plan: one Job for each prompt, with every default resolved."""

import hashlib
import logging
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from grpc import StatusCode
from pydantic import ValidationError

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError
from kvbaton.text.chat_template import ChatTemplate
from kvbaton.text.markup.formats import pick_formats
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.v1.job_pb2 import Job, Sampling, StopRules
from kvbaton_router.request import ChatRequest, CompletionRequest, GenerationRequest, SamplingFields, limits
from kvbaton_router.request.overflow import ContextOverflow
from kvbaton_router.request.prompts import Prompter
from kvbaton_router.request.steering import steer

log = logging.getLogger(__name__)

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_BELOW = 1e-5  # a temperature; dividing by less can overflow a logit
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Plan:
    model: str
    jobs: list[Job]
    n: int  # choice i of job j is choice j * n + i of the answer
    seed: int  # as the client would send it
    echoes: list[str] | None = None  # for each job, the text that its choices begin with
    returns_prompt_ids: bool = False
    grammar_param: str = ""  # the field that a grammar came from
    tools: Sequence[Tool] = ()  # those that may be called
    custom_tools: Collection[str] = ()  # the names of those that take text


class Planner:
    def __init__(self, config: ClusterConfig, folder: Path, vocabulary: Vocabulary) -> None:
        template = ChatTemplate.load(folder, config.chat_template)
        self.model_names = config.model_names
        self.vocabulary = vocabulary
        self._max_input_len = config.max_input_len
        self._formats = pick_formats(config.tool_parser, config.reasoning_parser, template.source, template.shows_tools)
        self.prompter = Prompter(vocabulary, template, config.chat_template_kwargs, self._formats)
        self._longest_token = max(map(len, vocabulary.token_bytes))
        self._defaults = _sampling_defaults(folder / "generation_config.json")
        self._biases = _suppressing_biases(folder / "generation_config.json", len(vocabulary))
        self._logprobs_mode = config.logprobs_mode
        drafters = [config.section(role).speculative_config for role in ("ctx", "gen")]
        drafts_matter = bool(drafters[1] and drafters[1].use_rejection_sampling)
        settings = (
            template.digest,
            config.chat_template_kwargs,
            self._formats,
            self._defaults,
            self._biases,
            self._logprobs_mode,
            drafts_matter and drafters,
        )
        self._settings = hashlib.sha256(repr(settings).encode()).digest()
        self._dated = "strftime_now" in template.source
        log.info("sampling defaults: %s", ", ".join(f"{name} {value}" for name, value in self._defaults.items()))

    @property
    def settings(self) -> bytes:
        """A digest of the router's settings that decide an answer's bits. It is part of `system_fingerprint`."""
        return self._settings + str(date.today()).encode() * self._dated

    def check_model(self, name: str) -> None:
        if name and name not in self.model_names:
            message = f"The model {name[:200]!r} does not exist. This server has: {', '.join(self.model_names)}."
            raise RequestError(StatusCode.NOT_FOUND, message, param="model", code="model_not_found")

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        size = len(self.vocabulary)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            outside = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequest(
                f"{param}: token id {outside} is outside the vocabulary (0 to {size - 1})", param=param
            )

    def plan(self, request: ChatRequest | CompletionRequest, context: int, tenant: str = "") -> Plan:
        """Tokenises the request and builds its jobs. `context` limits a prompt and its output together, in tokens."""
        self.check_model(request.model)
        # A random seed has 53 bits, so that a client whose numbers are doubles reads it exactly.
        seed = secrets.randbits(53) if request.seed is None else request.seed
        salt = f"{tenant}:{request.cache_salt}"  # no tenant's name has a colon, so no salt can pass for another's
        job = Job(sampling=self._sampling(request, seed), stop=self._stop_rules(request), cache_salt=salt)
        job.always_draft, job.always_split = request.always_draft, request.always_split
        job.processed_logprobs = (request.logprobs_mode or self._logprobs_mode) == "processed_logprobs"
        if request.prompt_logprobs is not None:
            job.score_prompt, job.prompt_top_logprobs = True, request.prompt_logprobs
        param, grammar = request.constraint() or ("", None)
        if grammar and (size := grammar.ByteSize()) > limits.GRAMMAR_BYTES:
            raise InvalidRequest(f"{param} is too large: {size} bytes, of {limits.GRAMMAR_BYTES} allowed", param=param)
        plan = Plan(
            self.model_names[0], [], request.n, seed, returns_prompt_ids=request.return_token_ids, grammar_param=param
        )
        if isinstance(request, ChatRequest):
            return self._within_input_limit(self._plan_chat(request, context, plan, job, grammar), "messages")
        return self._within_input_limit(self._plan_completion(request, context, plan, job, grammar), "prompt")

    def _within_input_limit(self, plan: Plan, param: str) -> Plan:
        if (most := self._max_input_len) and (longest := max(len(job.prompt) for job in plan.jobs)) > most:
            message = f"the prompt has {longest} tokens, and this server's max_input_len is {most}"
            raise InvalidRequest(message, param=param, code="context_length_exceeded")
        return plan

    def _plan_completion(
        self, request: CompletionRequest, context: int, plan: Plan, common: Job, grammar: Grammar | None
    ) -> Plan:
        if len(request.prompt) * request.n > limits.CHOICES:
            raise InvalidRequest(f"prompts times n may come to {limits.CHOICES} choices at most", param="n")
        if grammar:
            common.grammar.CopyFrom(grammar)
        if request.logprobs is not None:
            common.top_logprobs = request.logprobs
            if request.echo:
                common.score_prompt = True
                common.prompt_top_logprobs = max(request.logprobs, common.prompt_top_logprobs)
        listed = len(common.sampling.logit_bias) + len(request.stop_token_ids)
        if len(request.prompt) * (common.ByteSize() + listed * limits.LISTED_TOKEN_BYTES) > limits.COPIED_BYTES:
            message = "too many prompts for a grammar, biases and stops of this size; send fewer in each request"
            raise InvalidRequest(message, param="prompt")
        jobs, echoes = [], []
        prompt_tokens = echoed_chars = 0
        for prompt in request.prompt:
            if isinstance(prompt, str):
                self._check_text_fits(prompt, request, context, "prompt")
                tokens = self.prompter.encode(prompt, request.add_special_tokens, _last_tokens(request, context))
            else:
                tokens = prompt
            self.check_tokens(tokens, "prompt")  # a tokenizer may have tokens that its model lacks, as for images
            job = _fit(common, tokens, request, context, "prompt", _COMPLETION_TOKENS)
            jobs.append(job)
            if (prompt_tokens := prompt_tokens + len(job.prompt)) > limits.PROMPT_TOKENS:
                raise InvalidRequest(f"the prompts may come to {limits.PROMPT_TOKENS} tokens at most", param="prompt")
            _check_returned_prompts(request, prompt_tokens, job.prompt_top_logprobs)
            if request.echo:
                as_given = isinstance(prompt, str) and len(job.prompt) == len(tokens)
                echoes.append(str(prompt) if as_given else self.decode(list(job.prompt), "echo"))
                if (echoed_chars := echoed_chars + len(echoes[-1]) * request.n) > limits.HELD_CHARS:
                    message = f"echoed characters times n may come to {limits.HELD_CHARS} at most"
                    raise InvalidRequest(message, param="echo")
        return replace(plan, jobs=jobs, echoes=echoes or None)

    def _plan_chat(self, request: ChatRequest, context: int, plan: Plan, job: Job, grammar: Grammar | None) -> Plan:
        if request.logprobs:
            job.top_logprobs = request.top_logprobs
        elif request.top_logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")

        text = self.prompter.render(request)
        self._check_text_fits(text, request, context, "messages")
        steering = steer(request, text, grammar, self._formats, self.prompter.thinking_budget(request))
        if steering.grammar:
            job.grammar.CopyFrom(steering.grammar)
        if steering.markup:
            job.stop.markup.CopyFrom(steering.markup)
        tokens = self.prompter.encode_chat(text, request.add_special_tokens, _last_tokens(request, context))
        job = _fit(job, tokens, request, context, "messages", context)
        _check_returned_prompts(request, len(job.prompt), job.prompt_top_logprobs)
        return replace(
            plan,
            jobs=[job],
            grammar_param="tools" if steering.tools and not job.stop.markup.constrained else plan.grammar_param,
            tools=steering.tools,
            custom_tools={tool.custom.name for tool in request.tools if tool.custom and tool.type == "custom"},
        )

    def decode(self, tokens: list[int], param: str = "tokens") -> str:
        spellings = self.vocabulary.token_bytes
        if (size := sum(len(spellings[token]) for token in tokens)) > limits.HELD_CHARS:
            raise InvalidRequest(f"the tokens spell {size} bytes, of {limits.HELD_CHARS} allowed", param=param)
        text: str = self.vocabulary.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def _sampling(self, request: GenerationRequest, seed: int) -> Sampling:
        self.check_tokens(request.logit_bias, "logit_bias")
        chosen = self._defaults | {name: v for name in self._defaults if (v := getattr(request, name)) is not None}
        if chosen["temperature"] < _GREEDY_BELOW or chosen["top_p"] == 0:
            chosen.update(temperature=0, top_p=1)
        if not 0 < chosen["top_k"] < len(self.vocabulary):
            chosen["top_k"] = 0
        return Sampling(
            seed=seed % 2**64,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=self._biases | request.logit_bias,
            **chosen,
        )

    def _stop_rules(self, request: GenerationRequest) -> StopRules:
        self.check_tokens(request.stop_token_ids, "stop_token_ids")
        return StopRules(
            token_ids=sorted({*request.stop_token_ids, *(() if request.ignore_eos else self.vocabulary.eos_ids)}),
            strings=request.stop,
            include_in_text=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
        )

    def _check_text_fits(self, text: str, request: GenerationRequest, context: int, param: str) -> None:
        """Refuses a text that is far too long, without the time and memory that tokenising it would take."""
        fewest = len(text) // self._longest_token
        if fewest > context and request.truncate_prompt_tokens is None:
            raise ContextOverflow(context, fewest, f"your prompt has at least {fewest} tokens", param)


def _sampling_defaults(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    if settings.get("do_sample") is False:
        settings["temperature"] = 0
    try:
        return _NEUTRAL_SAMPLING | SamplingFields.model_validate(settings).model_dump(exclude_none=True)
    except ValidationError as errors:
        error = errors.errors()[0]
        raise SetupError(f"{path}: {error['loc'][0]}: {error['msg']}") from None


def _suppressing_biases(path: Path, vocab_size: int) -> dict[int, float]:
    """The lowest `logit_bias` for each of `suppress_tokens`. Without it, Gemma 4 12B puts its tag for audio in text."""
    tokens = read_json(path).get("suppress_tokens") or []
    if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        raise SetupError(f"{path}: suppress_tokens must list token ids from 0 to {vocab_size - 1}")
    return dict.fromkeys(tokens, -100.0)


def _check_returned_prompts(request: GenerationRequest, tokens: int, top: int) -> None:
    """Refuses a request that would return too much of its prompts, as echoes, token ids or logprobs."""
    if tokens * request.n * (1 + top) <= limits.HELD_TOKENS:
        return
    for param, asked in [
        ("echo", isinstance(request, CompletionRequest) and request.echo),
        ("prompt_logprobs", request.prompt_logprobs is not None),
        ("return_token_ids", request.return_token_ids),
    ]:
        if asked:
            message = (
                f"with {param}, prompt tokens times n times (1 + logprobs) may come to {limits.HELD_TOKENS} at most"
            )
            raise InvalidRequest(message, param=param)


def _last_tokens(request: GenerationRequest, context: int) -> int | None:
    """How many of a prompt's last tokens `_fit` needs, or None for all. One extra shows that it was truncated."""
    keep = request.truncate_prompt_tokens
    return context + 1 if keep is not None and keep <= context else None


def _fit(common: Job, tokens: list[int], request: GenerationRequest, context: int, param: str, default: int) -> Job:
    """The job for one prompt. If the request sets no max_tokens, it is `default`, reduced to fit the context."""
    asked = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    if asked is not None and request.min_tokens > asked:
        raise InvalidRequest(f"min_tokens ({request.min_tokens}) is above max_tokens ({asked})", param="min_tokens")
    if asked and request.clamp_max_tokens:
        default = asked
        asked = None
    needed = max(1, request.min_tokens) if asked is None else asked
    if (keep := request.truncate_prompt_tokens) == 0:
        raise InvalidRequest("truncate_prompt_tokens must be positive, or -1", param="truncate_prompt_tokens")
    if keep is not None:
        tokens = tokens[-(keep if keep > 0 else max(1, context - needed)) :]
    if not tokens:
        raise InvalidRequest("the prompt is empty", param=param)
    if len(tokens) + needed > context:
        detail = f"you requested {len(tokens) + needed} tokens ({len(tokens)} in the prompt, {needed} to generate)"
        raise ContextOverflow(context, len(tokens), detail, param)

    job = Job(prompt=tokens)
    job.MergeFrom(common)
    job.stop.min_tokens = request.min_tokens
    job.stop.max_tokens = min(max(default, needed), context - len(tokens)) if asked is None else asked
    return job
