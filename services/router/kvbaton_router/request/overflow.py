"""The refusal of a prompt that is too long, from which agents recover by shortening their history."""

from kvbaton.errors import InvalidRequest


class ContextOverflow(InvalidRequest):
    """It keeps the numbers, for an API whose clients expect other words."""

    def __init__(self, context: int, prompt_tokens: int, detail: str, param: str) -> None:
        # LiteLLM and other clients know this error by its opening words.
        message = f"This model's maximum context length is {context} tokens. However, {detail}."
        super().__init__(message, param=param, code="context_length_exceeded")
        self.context = context
        self.prompt_tokens = prompt_tokens
