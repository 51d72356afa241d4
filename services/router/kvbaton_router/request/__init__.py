"""What clients send, validated. HTTP bodies and gRPC messages become the same types here."""

from kvbaton_router.request.models import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    DetokenizeRequest,
    GenerationRequest,
    SamplingFields,
    StreamOptions,
    TokenizeChatRequest,
    TokenizeRequest,
)
from kvbaton_router.request.overflow import ContextOverflow
from kvbaton_router.request.parse import DocumentBudget, load_json, validate

__all__ = [
    "ChatRequest",
    "CompletionRequest",
    "ContextOverflow",
    "Conversation",
    "DetokenizeRequest",
    "DocumentBudget",
    "GenerationRequest",
    "SamplingFields",
    "StreamOptions",
    "TokenizeChatRequest",
    "TokenizeRequest",
    "load_json",
    "validate",
]
