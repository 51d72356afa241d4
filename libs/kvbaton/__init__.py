"""A disaggregated LLM server whose split cannot be seen in the answer."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvbaton.client import AsyncClient, Client, RequestError, Result

__all__ = ["AsyncClient", "Client", "RequestError", "Result"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Loads the client on first use: gRPC is slow to import, and the command line imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from kvbaton import client

        return getattr(client, name)
