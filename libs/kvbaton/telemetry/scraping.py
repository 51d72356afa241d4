"""Answering Prometheus: with this process's metrics, and with those of its family if it has one."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from prometheus_client import generate_latest, start_http_server
from prometheus_client.core import REGISTRY, GaugeMetricFamily, Metric

from kvbaton.rpc import join_address
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import family
from kvbaton.telemetry.metrics import Collector

_MEMBER_TIMEOUT_S = 1.0
_LOOP_TIMEOUT_S = 10.0

# For each metric: its name, meaning and type, and its samples' names, labels and values.
_Reading = list[tuple[str, str, str, list[tuple[str, dict[str, str], float]]]]


async def exposition() -> bytes:
    metrics = await _scrape()
    return generate_latest(Collector(lambda: metrics))


@contextmanager
def on_port(host: str, port: int) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    collector = Collector(lambda: asyncio.run_coroutine_threadsafe(_scrape(), loop).result(_LOOP_TIMEOUT_S))
    if host == "::" and not socket.has_dualstack_ipv6():  # as the other ports take it: every address that the host has
        host = "0.0.0.0"
    try:
        server, _ = start_http_server(port, host, collector)
    except OSError as error:
        raise SetupError(f"cannot serve metrics on {join_address(host, port)}: {error.strerror}") from None
    with closing(server.socket):  # its own shutdown would wait half a second for its thread
        yield


@asynccontextmanager
async def at_socket(path: Path) -> AsyncIterator[None]:
    """For the other members of the family."""

    def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        reading = [(m.name, m.documentation, m.type, [sample[:3] for sample in m.samples]) for m in REGISTRY.collect()]
        writer.write(json.dumps(reading).encode())
        writer.close()

    try:
        with closing(await asyncio.start_unix_server(answer, path)):
            yield
    finally:
        path.unlink(missing_ok=True)


async def _scrape() -> list[Metric]:
    if not (members := family.members()):
        return list(REGISTRY.collect())
    up = GaugeMetricFamily("kvbaton_process_up", "Whether a process answered this scrape.", labels=["process"])
    merged: dict[str, Metric] = {up.name: up}
    for process, reading in zip(members, await asyncio.gather(*map(_ask, members.values())), strict=True):
        up.add_metric([process], bool(reading))
        for name, meaning, kind, samples in reading:
            metric = merged.setdefault(name, Metric(name, meaning, kind))
            for sample, labels, value in samples:
                metric.add_sample(sample, labels | {"process": process}, value)
    return list(merged.values())


async def _ask(path: Path) -> _Reading:
    """Empty if the process is dead or frozen."""
    try:
        async with asyncio.timeout(_MEMBER_TIMEOUT_S):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                reading: _Reading = json.loads(await reader.read())
                return reading
    except (OSError, ValueError):
        return []
