"""A worker's process on a host other than its leader's. It starts that host's ranks, and hands them each pass."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import grpc

from kvbaton.config import ClusterConfig, WorkerConfig
from kvbaton.kv.shared_memory import allocate
from kvbaton.model.hub import fetch_model
from kvbaton.model.sharding import shards
from kvbaton.net.rpc import Listener, dial, listen
from kvbaton.runtime import process
from kvbaton.runtime.launch import CORES_FILE_BYTES, WorkerLaunch
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT, Watchdog, race
from kvbaton.runtime.supervisor import hang_seconds
from kvbaton.setup_error import SetupError
from kvbaton.v1 import ranks_pb2 as pb
from kvbaton.v1.ranks_pb2_grpc import RankServiceStub
from kvbaton_engine.backends.choice import choose, usable_gpus
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.ranks.children import ChildRanks
from kvbaton_engine.ranks.hosts import beat, terms_of
from kvbaton_engine.ranks.messages import Assignment, Meeting
from kvbaton_engine.weights.disk_cache import check_cache
from kvbaton_engine.weights.stamps import FolderStamp
from kvbaton_engine.worker.memory import free_memory
from kvbaton_engine.worker.sidecar import connect_sidecars

log = logging.getLogger(__name__)

_RETRY_S = 0.25
_QUIET_ATTEMPTS = 40
_LAST_WORDS_S = 1.0


async def serve(cluster: ClusterConfig, role: str, launch: WorkerLaunch) -> None:
    """Returns when the worker has drained. Raises when it has lost a rank, here or on any other host."""
    usable_gpus()  # may import torch, which blocks for seconds: once listening, that would look like a freeze
    async with listen(launch.listen, {}, health_port=launch.health_port) as listener:
        host = await asyncio.to_thread(_Host, cluster, role, launch)
        leader = await _Leader.join(launch.leader, host.terms)
        try:
            await host.follow(leader, listener)
        except SetupError as error:
            await leader.leave(str(error))
            raise


class _Leader:
    """The connection to the worker's leader: one streaming call of `RankService.Join`."""

    def __init__(self, address: str, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.outbox: asyncio.Queue[pb.JoinRequest] = asyncio.Queue()
        self._call = RankServiceStub(channel).Join()
        self.responses = aiter(self._call)
        self._sending: asyncio.Task[None] | None = None  # once the leader has answered

    @staticmethod
    async def join(address: str, ours: Mapping[str, str]) -> "_Leader":
        """Connects to the leader, retrying until it has started.

        Raises before joining if the two hosts' settings differ.
        """
        attempts = 0
        while True:
            # A new channel looks the name up again, and a leader that has restarted may have a new address.
            leader = _Leader(address, channel := dial(address))
            try:
                theirs = (await anext(leader.responses)).terms.values
                break
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise SetupError(f"{address} is not the leader of a worker that spans hosts") from None
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise SetupError(f"its leader at {address} refused it: {error.details()}") from None
                if (attempts := attempts + 1) == _QUIET_ATTEMPTS:
                    log.warning("still waiting for its leader at %s: %s", address, error.details())
            await channel.close()
            await asyncio.sleep(_RETRY_S)
        for name, value in ours.items():
            if value != theirs.get(name):
                raise SetupError(f"{name} is {value} here, but {theirs.get(name)} on its leader at {address}")
        leader._sending = asyncio.create_task(leader._send_all())
        return leader

    def send(self, request: pb.JoinRequest) -> None:
        self.outbox.put_nowait(request)

    async def leave(self, error: str) -> None:
        """Sends the error to the leader, and waits briefly for the leader to end the call."""
        self.send(pb.JoinRequest(error=error))
        await race(self._call.code(), asyncio.sleep(_LAST_WORDS_S))

    async def _send_all(self) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the call has ended, and a read says why
            while True:
                await self._call.write(await self.outbox.get())


class _Host:
    def __init__(self, cluster: ClusterConfig, role: str, launch: WorkerLaunch) -> None:
        """Fetches the model and opens the backend, so that what can fail on this host alone fails before it joins."""
        self._config, self._launch = cluster.section(role), launch
        self._freeze_s = cluster.freeze_timeout_ms / 1000
        check_cache()
        self._folder = fetch_model(cluster.model, cluster.revision)
        self._files = FolderStamp(self._folder)
        self._architecture = load_architecture(self._folder, self._config.quantization, self._config.max_seq_len)
        split, each = shards(self._architecture, *self._config.parallel_sizes), self._config.ranks_per_host
        self._shards = split[launch.host_index * each :][:each]
        self._cores_fd = allocate(CORES_FILE_BYTES)
        self._backend = choose(self._config, launch.first_gpu, self._cores_fd)
        self.terms = terms_of(role, self._config, cluster.freeze_timeout_ms, self._architecture)

    async def follow(self, leader: _Leader, listener: Listener) -> None:
        launch, hang_s = self._launch, hang_seconds(self._freeze_s)
        assignment: asyncio.Future[pb.HostAssignment] = asyncio.Future()
        statuses: asyncio.Queue[pb.RankStatus] = asyncio.Queue()
        ranks, watchdog = ChildRanks(self._freeze_s, statuses.put_nowait), Watchdog(hang_s)

        async def hear() -> None:
            with suppress(grpc.aio.AioRpcError):
                async for response in leader.responses:
                    watchdog.feed()
                    match response.WhichOneof("kind"):
                        case "step":
                            ranks.tell(response.step)
                        case "assignment":
                            assignment.set_result(response.assignment)
                        case "refusal":
                            raise SetupError(f"its leader at {leader.address} refused it: {response.refusal}")
                        case "dismissed":
                            log.info("its worker has drained")
                            return
            raise SetupError(f"it lost its leader at {leader.address}: its connection ended")

        async def notice_silence() -> None:
            await watchdog.expiry()
            raise SetupError(f"it lost its leader at {leader.address}: it was silent for {hang_s:g} seconds")

        share = self._backend.gpu_share(launch.ranks_on_host or launch.workers_on_host * len(self._shards))
        free = free_memory() if share is None else share
        hello = pb.HostHello(host=launch.host_index, free_bytes=free, workers=launch.workers_on_host)
        leader.send(pb.JoinRequest(hello=hello))
        await race(
            hear(),
            notice_silence(),
            beat(self._freeze_s, leader.outbox, pb.JoinRequest()),
            self._start_ranks(assignment, ranks, leader),
            ranks.run(),
            self._report_ranks(statuses, leader, listener),
        )

    async def _start_ranks(
        self, assignment: asyncio.Future[pb.HostAssignment], ranks: ChildRanks, leader: _Leader
    ) -> None:
        """Starts this host's ranks once the leader has assigned them, and then stays attached to their sidecars."""
        task, launch = await assignment, self._launch
        config = WorkerConfig.model_validate_json(task.config)
        sidecars = await connect_sidecars(launch.sidecar_socket, task.pools, self._backend)

        def report(place: int) -> None:
            sidecar = sidecars[place]
            state = pb.SidecarState(rank=self._shards[place].rank, identity=sidecar.identity, gone=sidecar.gone)
            state.trouble = sidecar.trouble.result() if sidecar.trouble.done() else ""
            state.identity.ClearField("gpu_pool")
            leader.send(pb.JoinRequest(sidecar=state))

        for place in range(len(sidecars)):
            report(place)
        assignments = [
            Assignment(
                shard=shard,
                config=config,
                gpu=launch.first_gpu + place,
                folder=self._folder,
                architecture=self._architecture,
                layout=task.layouts[place].SerializeToString(),
                step_tokens=task.step_tokens,
                captured=tuple(task.captured),
                pool=sidecars[place].pool,
                cores_fd=self._cores_fd,
                rendezvous=Meeting(leader.address, launch.interface, task.link_key),
                report_s=self._freeze_s / BEATS_PER_TIMEOUT,
            )
            for place, shard in enumerate(self._shards)
        ]
        ranks.start(launch.name, assignments)
        await race(*(each.stay_attached(self._freeze_s, partial(report, place)) for place, each in enumerate(sidecars)))

    async def _report_ranks(self, statuses: asyncio.Queue[pb.RankStatus], leader: _Leader, listener: Listener) -> None:
        loading = {shard.rank for shard in self._shards}
        while loading:
            if (status := await statuses.get()).loaded:
                await asyncio.to_thread(self._files.check_unchanged)
                loading.discard(status.rank)
            leader.send(pb.JoinRequest(status=status))

        async def pass_on() -> None:
            while True:
                leader.send(pb.JoinRequest(status=await statuses.get()))

        async def drain_when_told() -> None:
            """On termination, asks the leader to drain.

            The ranks keep running until its answers have ended or moved.
            """
            await process.terminated()
            log.info("asking its worker to drain")
            leader.send(pb.JoinRequest(drain=True))
            await listener.set_serving(False)

        log.info("serving its ranks for the leader at %s", leader.address)
        await listener.set_serving(True)
        await asyncio.gather(pass_on(), drain_when_told())
