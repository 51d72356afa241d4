"""Fields that a request's type does not have: those of other servers, and those that nobody knows."""

import json
import logging
from typing import Any

from kvbaton.errors import InvalidRequest

log = logging.getLogger(__name__)

# Fields of OpenAI and of other servers that would change the answer, with the values at which they do not.
# Null and an empty list or object always pass.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad": (),
    "bad_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "detokenize": (True,),
    "disaggregated_params": (),
    "documents": (),
    "early_stopping": (False,),
    "ebnf": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "guided_decoding_backend": ("auto",),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "json_schema": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "lora_request": (),
    "min_new_tokens": (0,),
    "mirostat": (0,),
    "mm_processor_kwargs": (),
    "modalities": (["text"],),
    "moderation": (),
    "n_predict": (-1,),
    "no_repeat_ngram_size": (0,),
    "prediction": (),
    "priority": (0,),
    "prompt_embeds": (),
    "prompt_ignore_length": (0,),
    "prompt_token_ids": (),
    "regex": (),
    "repeat_penalty": (1,),
    "return_context_logits": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "top_p_min": (0,),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": (),
    "web_search_options": (),
    # Our own fields, when they are sent to an endpoint that does not have them.
    "add_generation_prompt": (True,),
    "chat_template_kwargs": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "return_token_ids": (False,),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": (),
    "top_logprobs": (0,),
}

# They label a request, or tune a service that has no bearing on the answer.
_HARMLESS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}

_MOST_LOGGED, _LONGEST_NAME = 100, 64
_logged: set[str] = set()


def check_other_fields(fields: dict[str, Any]) -> None:
    """Refuses a known field that asks for what we lack, and logs the name of an unknown one once."""
    for name, value in fields.items():
        if value is None or name in _HARMLESS:
            continue
        if (neutral := _NEUTRAL.get(name)) is not None:
            if value not in (*neutral, [], {}):
                allowed = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                message = f"{name} is not supported here: leave it out{allowed}"
                raise InvalidRequest(message, param=name, code="unsupported_parameter")
        elif len(_logged) < _MOST_LOGGED and name[:_LONGEST_NAME] not in _logged:
            _logged.add(name[:_LONGEST_NAME])
            log.warning("ignoring the unknown request field %a", name[:_LONGEST_NAME])
