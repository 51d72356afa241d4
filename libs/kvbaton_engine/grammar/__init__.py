"""Structured output: a grammar becomes, at each step, the set of tokens that may come next.

Regexes, GBNF and JSON Schema are parsed and checked here, and an engine gets only a plain form that it follows exactly.
Left to themselves, the engines read these languages differently, and pass over some of what they do not know.
"""

from kvbaton_engine.grammar.engine import GrammarEngine
from kvbaton_engine.grammar.matcher import CompiledGrammar, Matcher

__all__ = ["CompiledGrammar", "GrammarEngine", "Matcher"]
