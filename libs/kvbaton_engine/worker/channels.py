"""A worker's channels to other workers."""

import grpc

from kvbaton.net.rpc import dial

MOST_CHANNELS = 256  # workers come and go, each at a new address, and none says that it has left


class ChannelCache:
    """An LRU cache of gRPC channels. An evicted channel closes when its last user releases it."""

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}  # the least recently used first

    def get(self, address: str) -> grpc.aio.Channel:
        known = self._channels.pop(address, None)
        channel = self._channels[address] = known or dial(address)
        if len(self._channels) > MOST_CHANNELS:
            del self._channels[next(iter(self._channels))]
        return channel

    def forget(self, address: str) -> None:
        """Drops a failed channel, whose backoff would fail the first calls to a new worker at that address."""
        self._channels.pop(address, None)
