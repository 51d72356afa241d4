"""The requests. A field that is None takes the model's default, or one that depends on the prompt."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema

from kvbaton.config.schema import LogprobsMode
from kvbaton_router.request import limits
from kvbaton_router.request.chat import Message
from kvbaton_router.request.constraints import Constraints
from kvbaton_router.request.parse import OR_A_STRING, Also, Document, Int, List, Shape
from kvbaton_router.request.thinking import ThinkingFields
from kvbaton_router.request.tools import CHOICE_WORDS, Tool, ToolChoice

Prompt = str | list[int]


def _prompts(value: Any) -> list[Prompt]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts: list[Any] = value if several else [value]
    if len(prompts) > limits.PROMPTS:
        raise ValueError(f"a request may have {limits.PROMPTS} prompts, and this one has {len(prompts)}")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


def _logit_bias(value: Any) -> dict[int, float]:
    if isinstance(value, dict) and len(value) > limits.LISTED_TOKENS:
        raise ValueError(f"give {limits.LISTED_TOKENS} token ids at most")
    if not isinstance(value, dict):
        raise ValueError("give an object from token ids to biases")
    biases = {}
    for token, bias in value.items():
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError("each bias is a number from -100 to 100")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise ValueError(f"{token[:40]!r} is not a token id") from None
    return biases


def _stop_strings(value: Any) -> Any:
    """Drops empty strings. Clients send one to mean no stop, but it would match at once."""
    strings = [value] if isinstance(value, str) else value
    return [string for string in strings if string != ""] if isinstance(strings, list) else strings


def _unless_unlimited(value: Any) -> Any:
    """llama.cpp's clients send -1 for no limit."""
    return None if value == -1 else value


_Count = Annotated[Int, Field(ge=0, lt=2**63)]
_Limit = Annotated[_Count | None, BeforeValidator(_unless_unlimited), Also({"const": -1})]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[Int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_StopString = Annotated[str, Field(max_length=limits.STOP_STRING_CHARS)]
_StopStrings = Annotated[
    List[_StopString], Field(max_length=limits.STOP_STRINGS), BeforeValidator(_stop_strings), OR_A_STRING
]
_BIASES = WithJsonSchema(
    {
        "type": "object",
        "description": "By token id.",
        "additionalProperties": {"type": "number", "minimum": -100, "maximum": 100},
    }
)


class Addressed(Shape):
    model: str = ""  # empty: the one that is served


class SamplingFields(Shape):
    """The fields that a model's generation_config.json may set too."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[Int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Addressed, SamplingFields, Constraints):
    n: Annotated[Int, Field(ge=1, le=limits.N)] = 1
    seed: Annotated[Int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Annotated[dict[int, float], PlainValidator(_logit_bias), _BIASES] = Field(default_factory=dict)

    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    clamp_max_tokens: bool = False  # lower it to what the context has room for, instead of refusing the request
    min_tokens: _Count = 0
    stop: _StopStrings = Field(default_factory=list)
    stop_token_ids: List[Int] = Field(default_factory=list, max_length=limits.LISTED_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[Int, Field(ge=-1)] | None = None

    logprobs_mode: LogprobsMode | None = None  # None: as the config has it
    prompt_logprobs: _TopLogprobs | None = None
    return_token_ids: bool = False

    always_draft: bool = False
    always_split: bool = False
    # An empty salt is refused: it would share the cache with all unsalted requests.
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.CACHE_SALT_CHARS)] = ""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Prompt], PlainValidator(_prompts, json_schema_input_type=Prompt | list[Prompt])]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopLogprobs | None = None


class Conversation(ThinkingFields):
    """All that a chat template reads."""

    messages: Annotated[List[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=limits.TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, Also({"enum": list(CHOICE_WORDS)})] = ToolChoice(type="auto")
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Document[dict[str, Any]] = Field(default_factory=dict)
    add_special_tokens: bool = False  # the template writes them


class ChatRequest(GenerationRequest, Conversation):
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


class TokenizeRequest(Addressed):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Addressed, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: List[Int]
