"""The refusal of a prompt that is too long, from which agents recover by shortening their history."""

from kvbaton.errors import InvalidRequest


class ContextOverflow(InvalidRequest):
    """Keeps the token counts, so that another API can reword the message as its clients expect."""

    def __init__(self, context: int, prompt_tokens: int, detail: str, param: str) -> None:
        # LiteLLM and other clients know this error by its opening words.
        message = f"This model's maximum context length is {context} tokens. However, {detail}."
        super().__init__(message, param=param, code="context_length_exceeded")
        self.context = context
        self.prompt_tokens = prompt_tokens
