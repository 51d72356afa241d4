"""Runs all grammar work in child processes, which have budgets and can be killed. A thread has neither property.

    worker
      '- the root process     builds the engine's tables for the vocabulary, once
           '- a grammar's     compiles one grammar, and is its entry in the cache
                '- a job's    follows that job's choices through the grammar, and computes their masks

Each is a fork of the one above, so it starts in a millisecond or two, with all that its parent has built. The worker
has a socket to every one of them, and ends a process by closing that socket.
"""

from kvbaton_engine.grammar.hosting.cache import GrammarCache
from kvbaton_engine.grammar.hosting.guide import Constraint, Guide
from kvbaton_engine.grammar.hosting.messages import Budget, Masks

__all__ = ["Budget", "Constraint", "GrammarCache", "Guide", "Masks"]
