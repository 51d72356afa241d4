"""A choice's tokens as what a client sees: text, reasoning and tool calls."""
