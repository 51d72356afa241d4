"""The format of Granite 3.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

from kvbaton.text.markup.json_calls import JsonList


class Granite(JsonList):
    name = "granite"
    openers = ("<|tool_call|>", "<tool_call>")  # Granite 3.1 is asked for the first, and may write the second
