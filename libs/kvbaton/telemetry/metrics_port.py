"""`--metrics-port`: an HTTP port that answers every path with the metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from kvbaton.net import http_server
from kvbaton.net.browsers import BrowserPolicy
from kvbaton.net.rpc import is_loopback
from kvbaton.telemetry.metrics import Collector
from kvbaton.telemetry.scraping import scrape


@asynccontextmanager
async def listen(host: str, port: int) -> AsyncIterator[None]:
    # Beyond loopback the port is open to the network anyway, and Prometheus may know it by any name.
    browsers = BrowserPolicy([host if is_loopback(host) else "*"])

    async def respond(request: web.Request) -> web.StreamResponse:
        if browsers.refusal(request):
            return web.Response(status=403, text="This port refuses web pages and, on loopback, unknown host names.\n")
        metrics = await scrape()
        return await make_aiohttp_handler(Collector(lambda: metrics))(request)

    app = web.Application()
    app.router.add_get("/{path:.*}", respond)
    with http_server.bind(host, port, "serve metrics") as sock:
        async with http_server.listen(app, sock):
            yield
