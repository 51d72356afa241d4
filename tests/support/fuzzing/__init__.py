"""What must hold of each parser that we write, whatever it is given.

`make fuzz` searches for inputs that break these properties, and tests/fuzz tries seeded ones on every run.
"""

from support.fuzzing import agents, answers, files, grammars, requests
from support.fuzzing.target import TARGETS

__all__ = ["TARGETS", "agents", "answers", "files", "grammars", "requests"]
