"""A rank's links to the others, on torch.distributed: gloo on CPU, and NCCL on CUDA."""

import asyncio
import hmac
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from kvbaton.model.sharding import Shard
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import States
from kvbaton_engine.ranks.messages import Meeting
from kvbaton_engine.ranks.store import LeaderStore

# A rank that hangs is found by the worker's own watchdogs, which can tell it from one that is slow.
_PATIENCE = timedelta(days=1)
_LOOPBACK_INTERFACE = 1
_BLAME_S = 2.0


async def link(shard: Shard, device: str, rendezvous: Path | Meeting) -> "TorchLinks":
    """Connects this rank to the others. All the ranks must call it."""
    if isinstance(rendezvous, Meeting):
        store, interface, key = LeaderStore(rendezvous), rendezvous.interface, rendezvous.link_key
        return await asyncio.to_thread(TorchLinks, shard, device, store, interface, key)
    file = dist.FileStore(str(rendezvous), shard.tensor_size * shard.stages)  # type: ignore[attr-defined]
    return await asyncio.to_thread(TorchLinks, shard, device, file, socket.if_indextoname(_LOOPBACK_INTERFACE))


class TorchLinks:
    """Implements `Links`."""

    def __init__(self, shard: Shard, device: str, store: Store, interface: str, link_key: bytes = b"") -> None:
        self.shard = shard
        self._store = store  # torch does not keep the Python half of a store alive
        size, ranks = shard.tensor_size, shard.tensor_size * shard.stages
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without "=", NCCL treats the name as a prefix
        torch.set_num_threads(1)  # its pool would only compete with the kernels' threads
        if device != "cpu":
            torch.cuda.set_device(device)
        with _losing_a_rank():
            dist.init_process_group(
                "gloo" if device == "cpu" else "nccl",
                store=store,
                rank=shard.rank,
                world_size=ranks,
                timeout=_PATIENCE,
            )
            self._stage = None  # the group of this rank's stage, where that is not all of them
            if 1 < size < ranks:
                self._stage, _ = dist.new_subgroups(size, timeout=_PATIENCE)  # type: ignore[no-untyped-call]
            # Only gloo is authenticated. NCCL opens more connections as it needs them, which a check now would not
            # cover.
            if link_key and device == "cpu":
                for group in filter(None, (dist.group.WORLD, self._stage)):
                    authenticate(group, link_key)

        # NCCL connects at first use, and that too needs the store.
        row = torch.zeros(1, 1, device=device)
        if shard.stage > 0:
            self.receive(row)
        if size > 1:
            self.gather(row, row.repeat(1, size))
        if shard.stage < shard.stages - 1:
            self.send(row)
        _calm_gloo()

    def gather(self, x: torch.Tensor | States, out: torch.Tensor | States) -> None:
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        (rows, width), size = out.shape, self.shard.tensor_size
        # Even with no rows the ranks must meet: it is how rank 0 knows that the others have written a step's KV.
        part = x.new_empty(max(rows, 1), -(-width // size))
        part[:rows, : x.shape[1]] = x
        parts = x.new_empty(size, *part.shape)
        with _losing_a_rank():
            if x.is_cuda:
                dist.all_gather(list(parts), part, self._stage)
            else:  # gloo's own all-gather goes round a ring, and wakes three threads at each hop
                dist.all_to_all_single(parts, part.expand_as(parts).contiguous(), group=self._stage)
        out.copy_(parts.transpose(0, 1).flatten(1)[:rows, :width])

    def send(self, x: torch.Tensor | States) -> None:
        with _losing_a_rank():
            dist.send(torch.as_tensor(x).contiguous(), self.shard.rank - self.shard.tensor_size)

    def receive(self, out: torch.Tensor | States) -> None:
        out = torch.as_tensor(out)
        rows = out.new_empty(out.shape)
        with _losing_a_rank():
            dist.recv(rows, self.shard.rank + self.shard.tensor_size)
        out.copy_(rows)


def authenticate(group: dist.ProcessGroup, link_key: bytes) -> None:
    """Has each rank prove to every other that it knows the link key, before any other data is accepted from it.

    While a group forms, gloo takes any caller for the rank that it claims to be. After that, it uses no new connection.
    """
    own, ranks = group.rank(), range(group.size())

    def proof(sender: int, receiver: int) -> bytes:
        return hmac.digest(link_key, f"{sender} to {receiver} of {len(ranks)}".encode(), "sha256")

    sent = torch.tensor([list(proof(own, other)) for other in ranks], dtype=torch.uint8)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    if not all(hmac.compare_digest(bytes(received[other].tolist()), proof(other, own)) for other in ranks):
        raise SetupError("something other than the worker's own ranks has connected to one of them")


def _calm_gloo() -> None:
    """Gives gloo's network thread batch priority. It spins on a lock, so it must not preempt the lock's holder."""
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # a thread that has just ended
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _losing_a_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        time.sleep(_BLAME_S)  # if a rank has died, give the worker time to name it and end this process
        raise SetupError(f"it lost its link to another rank: {error}") from None
