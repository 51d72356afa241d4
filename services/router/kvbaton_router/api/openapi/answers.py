"""The shapes of the answers. They serve only to be described: for speed, the routes write plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Answer(BaseModel):
    """A field with a default is one that an answer may leave out."""

    model_config = ConfigDict(defer_build=True)


# Completions and Chat Completions

_FinishReason = Literal["stop", "length", "tool_calls"] | None


class PromptTokensDetails(_Answer):
    cached_tokens: int


class CompletionTokensDetails(_Answer):
    reasoning_tokens: int
    draft_tokens_proposed: int
    draft_tokens_accepted: int


class Usage(_Answer):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class RankedLogprob(_Answer):
    logprob: float
    rank: int
    decoded_token: str


class _AboutThePrompt(_Answer):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None = Field(None, description="Keyed by token id.")


class _Choice(_Answer):
    index: int
    finish_reason: _FinishReason
    token_ids: list[int] = Field(default_factory=list)


class _WithChoices(_Answer):
    id: str
    created: int
    model: str
    system_fingerprint: str = Field(description="Answers repeat bit for bit while this stays the same.")
    seed: int = Field(description="Send this seed again to get the same answer.")


class CompletionLogprobs(_Answer):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, _AboutThePrompt):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionChunk(_WithChoices):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage | None = None


class Completion(CompletionChunk):
    usage: Usage


class TokenLogprob(_Answer):
    token: str
    logprob: float
    bytes: list[int]


class ChosenTokenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(_Answer):
    content: list[ChosenTokenLogprob]
    refusal: None


class AnsweredCall(_Answer):
    """In a stream, a call's first piece has its id and name, and the later ones only its index and more text."""

    index: int = 0
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: dict[Literal["name", "arguments"], str] = Field(default_factory=dict)
    custom: dict[Literal["name", "input"], str] = Field(default_factory=dict)


class AnsweredMessage(_Answer):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    refusal: None = None
    reasoning_content: str = ""
    tool_calls: list[AnsweredCall] = Field(default_factory=list)


class ChatChoice(_Choice):
    message: AnsweredMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: AnsweredMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_WithChoices, _AboutThePrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChatCompletionChunk(_WithChoices, _AboutThePrompt):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None = None


# Responses


class OutputPart(_Answer):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[Any] = Field(default_factory=list)
    logprobs: list[Any] = Field(default_factory=list)


class _Item(_Answer):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputPart]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[OutputPart]
    content: list[OutputPart]


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str = ""


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResponseUsage(_Answer):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Response(_Answer):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    error: None
    model: str
    system_fingerprint: str
    seed: int
    output: list[MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem]
    usage: ResponseUsage
    # The rest repeats the request's settings.
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[Literal["format"], dict[str, Any]]
    reasoning: dict[Literal["effort", "summary"], str | None]
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    max_output_tokens: int | None
    max_tool_calls: int | None
    truncation: Literal["disabled"]
    store: Literal[False]
    background: Literal[False]
    previous_response_id: None
    service_tier: Literal["default"]
    metadata: dict[str, Any]
    prompt_cache_key: str | None
    safety_identifier: str | None


# Messages


class TextBlock(_Answer):
    type: Literal["text"]
    text: str


class ThinkingBlock(_Answer):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(_Answer):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessagesUsage(_Answer):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessagesAnswer(_Answer):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessagesUsage
    seed: int
    system_fingerprint: str | None


class TokenCount(_Answer):
    input_tokens: int


# The routes that do not generate


class Model(_Answer):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(_Answer):
    object: Literal["list"]
    data: list[Model]


class Tokenized(_Answer):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(_Answer):
    prompt: str


class Health(_Answer):
    status: Literal["ok"]


class Version(_Answer):
    version: str


class Role(_Answer):
    drafter: str | None
    block_reuse: bool


class Worker(_Answer):
    """It also has a whole number for each of the worker's counters, such as `tokens_generated`."""

    model_config = ConfigDict(extra="allow")

    id: str
    role: Literal["ctx", "gen"]
    address: str
    state: str
    detail: str
    fingerprint: str | None
    pids: list[int]
    sidecar_pids: list[int]
    transport: str | None
    max_seq_len: int
    blocks_total: int
    blocks_in_use: int
    blocks_indexed: int | None
    requests_waiting: int
    requests_running: int


class ClusterInfo(_Answer):
    model: str
    roles: dict[Literal["ctx", "gen"], Role]
    max_local_prefill_length: int | None
    workers: list[Worker]


# Failures


class OpenAiProblem(_Answer):
    message: str
    type: str
    param: str | None = Field(description="The request's field at fault.")
    code: str | None


class OpenAiError(_Answer):
    error: OpenAiProblem


class AnthropicProblem(_Answer):
    type: str
    message: str
    details: dict[str, str] = Field(default_factory=dict)


class AnthropicError(_Answer):
    type: Literal["error"]
    error: AnthropicProblem
    request_id: str
