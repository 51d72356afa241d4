"""Runs a role with its metrics served, and flushes its spans when it ends."""

from contextlib import AsyncExitStack

from kvbaton.runtime.process import Main
from kvbaton.telemetry import scrape_group, scraping, tracing


async def with_telemetry(
    main: Main, name: str, host: str, metrics_port: int | None, has_children: bool = False
) -> None:
    async with AsyncExitStack() as stack:
        stack.callback(main.close)  # it may never start
        stack.callback(tracing.flush)
        if metrics_port:
            from kvbaton.telemetry.metrics_port import listen  # here, so that only those with a port import aiohttp

            await stack.enter_async_context(listen(host, metrics_port))
            if has_children:
                stack.enter_context(scrape_group.created())
        if path := scrape_group.socket_of(name):
            await stack.enter_async_context(scraping.at_socket(path))
        await main
