"""Answering Prometheus: with this process's metrics, and with those of its scrape group if it has one."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import REGISTRY, GaugeMetricFamily, Metric

from kvbaton.telemetry import scrape_group
from kvbaton.telemetry.metrics import Collector

_MEMBER_TIMEOUT_S = 1.0

# For each metric: its name, meaning and type, and its samples' names, labels and values.
_Reading = list[tuple[str, str, str, list[tuple[str, dict[str, str], float]]]]


async def exposition() -> bytes:
    metrics = await scrape()
    # On a thread, since a mixture of experts has thousands of series, and streams must not wait for them.
    return await asyncio.to_thread(generate_latest, Collector(lambda: metrics))


@asynccontextmanager
async def at_socket(path: Path) -> AsyncIterator[None]:
    """Serves this process's metrics at a Unix socket, for the other members of its scrape group."""

    def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        reading = [(m.name, m.documentation, m.type, [sample[:3] for sample in m.samples]) for m in REGISTRY.collect()]
        writer.write(json.dumps(reading).encode())
        writer.close()

    try:
        with closing(await asyncio.start_unix_server(respond, path)):
            yield
    finally:
        path.unlink(missing_ok=True)


async def scrape() -> list[Metric]:
    if not (members := scrape_group.members()):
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
    """Reads another process's metrics. Empty if that process is dead or frozen."""
    try:
        async with asyncio.timeout(_MEMBER_TIMEOUT_S):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                reading: _Reading = json.loads(await reader.read())
                return reading
    except (OSError, ValueError):
        return []
