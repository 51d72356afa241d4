"""What every role does about telemetry, around its own work."""

from contextlib import AsyncExitStack

from kvbaton.process import Main
from kvbaton.telemetry import family, scraping, tracing


async def observed(main: Main, name: str, host: str, metrics_port: int | None) -> None:
    async with AsyncExitStack() as stack:
        stack.callback(main.close)  # it has not begun, if the port is taken
        stack.callback(tracing.flush)
        if metrics_port:
            stack.enter_context(scraping.on_port(host, metrics_port))
        if path := family.socket_of(name):
            await stack.enter_async_context(scraping.at_socket(path))
        await main
