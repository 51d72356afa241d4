"""How models mark their thoughts and tool calls in what they write.

Each format has a grammar, which holds a model to it, and a parser, which splits the text into content, reasoning and
calls. The router runs the parser to learn what to show. A worker runs it too, to learn where stop strings apply.
"""
