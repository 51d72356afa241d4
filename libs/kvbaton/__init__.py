"""A disaggregated LLM server whose split cannot be seen in the answer."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvbaton.setup_error import SetupError

if TYPE_CHECKING:
    from kvbaton.client import AsyncClient, Client, RequestError, Result
    from kvbaton.offline.llm import LLM

__all__ = ["LLM", "AsyncClient", "Client", "RequestError", "Result", "SetupError"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Loads the clients on first use: gRPC is slow to import, and the command line imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("kvbaton.offline.llm" if name == "LLM" else "kvbaton.client"), name)
