"""The registry of formats. To add one, list it here and in the config's schema. The property tests then cover it."""

from dataclasses import dataclass

from kvbaton.text.markup.formats import (
    deepseek,
    gemma4,
    granite,
    harmony,
    hermes,
    kimi_k2,
    llama3,
    mistral,
    pythonic,
    qwen_xml,
)
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_format import ToolFormat

HERMES = hermes.Hermes()
THINK = ThoughtFormat("think", "<think>", "</think>", padding="\n")

# A template's format is the first of these that it uses.
TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for each in (
        harmony.Harmony(),
        gemma4.Gemma4(),
        kimi_k2.KimiK2(),
        deepseek.DeepSeekV3(),
        deepseek.DeepSeekV31(),
        qwen_xml.QwenXml(),
        pythonic.Pythonic(),
        HERMES,
        llama3.Llama3(),
        granite.Granite(),
        mistral.MistralArgs(),
        mistral.Mistral(),
    )
}
_THOUGHTS_OF_ANY_MODEL = (gemma4.THOUGHT, mistral.THOUGHT, THINK)
THOUGHT_FORMATS = {each.name: each for each in (*_THOUGHTS_OF_ANY_MODEL, harmony.THOUGHT)}


@dataclass(frozen=True)
class Formats:
    """The formats in which one model writes tool calls and reasoning."""

    calls: ToolFormat = HERMES  # every model needs one, for forced calls and for calls in the history
    thought: ThoughtFormat | None = None
    reads_calls: bool = True  # whether calls that the model makes unforced are parsed too
    is_unknown: bool = False  # the template asks the model for a format that we do not have
    # Only the config says that it thinks, so the model may omit the tag that starts a thought.
    always_thinks: bool = False


def pick_formats(tool_parser: str, reasoning_parser: str, template: str, shows_tools: bool) -> Formats:
    """Each setting is auto, none or a format's name. `template` is the chat template's source."""
    calls = TOOL_FORMATS.get(tool_parser) or next((f for f in TOOL_FORMATS.values() if f.is_used_by(template)), None)
    thought = THOUGHT_FORMATS.get(reasoning_parser)
    if reasoning_parser == "auto":
        thought = (calls and calls.thought) or next((f for f in _THOUGHTS_OF_ANY_MODEL if f.is_used_by(template)), None)
    # If the template has no place for tools, our own words ask the model for the Hermes format.
    is_unknown = tool_parser == "auto" and calls is None and shows_tools
    always_thinks = reasoning_parser != "auto" and thought is not None and not thought.is_used_by(template)
    return Formats(calls or HERMES, thought, tool_parser != "none" and not is_unknown, is_unknown, always_thinks)
