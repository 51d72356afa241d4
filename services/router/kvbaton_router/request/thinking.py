"""The fields in which different APIs say whether, how hard and how long a model should think."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvbaton_router.request.parse import Also, Int, Off, Shape

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Budget = Annotated[Int, Field(ge=-1, lt=2**32)]  # -1: no limit
_OR_A_SWITCH = Also({"type": "boolean"})

SWITCHES = ("enable_thinking", "thinking")  # as chat templates name the variable
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


@dataclass(frozen=True)
class Thinking:
    """What a request asks of the model's thinking. A field that is None is left to the model and its template."""

    enabled: bool | None
    effort: Effort | None
    budget: int | None  # in tokens

    def for_template(self) -> dict[str, Any]:
        variables: dict[str, Any] = {} if self.enabled is None else dict.fromkeys(SWITCHES, self.enabled)
        if effort := "none" if self.enabled is False else self.effort:
            variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(effort, effort)
        return variables


class OpenAiReasoning(Shape):
    """OpenAI's `reasoning` object, with the fields that OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None
    exclude: Off = False


class AnthropicThinking(Shape):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: _Budget | None = None


def _reasoning(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


def _thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class ThinkingFields(Shape):
    enable_thinking: bool | None = None
    thinking: Annotated[AnthropicThinking, BeforeValidator(_thinking), _OR_A_SWITCH] = AnthropicThinking()
    reasoning: Annotated[OpenAiReasoning, BeforeValidator(_reasoning), _OR_A_SWITCH] = OpenAiReasoning()
    reasoning_effort: Effort | None = None
    thinking_token_budget: _Budget | None = None

    def wanted_thinking(self, own_variables: Mapping[str, Any], default_variables: Mapping[str, Any]) -> Thinking:
        """Combines the fields. An on/off switch overrides an effort or a budget, which otherwise turn thinking on.

        An effort of "none" or a budget of 0 turns it off. The request's own template variables override all of these,
        and the config's apply only if nothing else is set.
        """
        effort = self.reasoning_effort or self.reasoning.effort
        budgets = (self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        budget = min((tokens for tokens in budgets if tokens is not None and tokens >= 0), default=None)
        switches = (
            *map(own_variables.get, SWITCHES),
            self.enable_thinking,
            {"enabled": True, "disabled": False}.get(self.thinking.type),
            self.reasoning.enabled,
            None if effort is None else effort != "none",
            None if budget is None else budget > 0,
            *map(default_variables.get, SWITCHES),
        )
        return Thinking(next((on for on in switches if isinstance(on, bool)), None), effort, budget)
