"""The sidecar's real tier service for a simulated worker, over a disk that all of them share and that can go wrong."""

import errno

from kvbaton_sidecar.memory import HostMemory
from kvbaton_sidecar.tiers.service import TierService
from kvbaton_sidecar.tiers.store import HostStore
from support.virtual import Hang


def tier_keys(host=0, disk=0):
    return {"host_cache_size": host, "disk_cache_size": disk, "disk_cache_path": "simulated"}


class SimulatedDisk(HostStore):
    fault, reads = None, 0

    def suffer(self, fault, rng):
        """The faults "full" and "hang" last until the next call, and "damage" spoils a third of what it has."""
        self.fault = fault
        for key, record in self._records.items():
            if fault == "damage" and rng.random() < 1 / 3:
                at = rng.randrange(len(record))
                self._records[key] = record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]

    def has(self, key):
        if self.fault == "hang":
            raise Hang
        return super().has(key)

    def get(self, key):
        self.reads += len(key) == 16  # a block, and not a layout
        return super().get(key) if self.has(key) else None

    def add(self, key, record):
        if not self.has(key) and self.fault == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        super().add(key, record)


class WatchedMemory(HostMemory):
    def __init__(self, node):
        super().__init__(node.sidecar.memory)
        self._node = node

    def scatter(self, parts, data):
        for part in parts:
            self._node.check_landing(part.start)
        super().scatter(parts, data)


def serve_tiers(node, cache, disk, stack):
    service = TierService()
    stores = {name: HostStore(size) if name == "host" else disk for name, size in cache.tier_sizes.items()}
    stack.enter_context(service.serving(node.sidecar.identity.sidecar.incarnation, stores, WatchedMemory(node)))
    return service
