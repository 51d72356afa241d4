"""An event loop on a clock of its own, with hosts that can be frozen, and gRPC calls between them that can go wrong."""

import asyncio
import contextvars
from collections import deque
from copy import copy
from functools import partial
from types import SimpleNamespace

import grpc

HOST = contextvars.ContextVar("host", default=None)
PING_TIMEOUT_S = 20


class Hang(Exception):
    """Raised by a call in an executor, to say that it never returns."""


class Host:
    """One process. Whatever is scheduled from its tasks belongs to it."""

    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.alive = True
        self.thaws_at = 0.0
        self.servicers = []
        self.context = contextvars.copy_context()
        self.context.run(HOST.set, self)

    def spawn(self, coroutine):
        return self.loop.create_task(coroutine, context=self.context.copy())


class ReadyQueue(deque):
    """The loop's queue of callbacks to run. Those of a frozen host are put off until it thaws."""

    def __init__(self, loop):
        super().__init__()
        self._loop, self._backlogs = loop, {}

    def append(self, handle):
        host = handle._context.get(HOST)
        if host in self._backlogs:
            self._backlogs[host].append(handle)
        elif host and host.thaws_at > self._loop.now:
            self._backlogs[host] = [handle]
            self._loop.call_at(host.thaws_at, self._thaw, host, context=contextvars.Context())
        else:
            super().append(handle)

    def _thaw(self, host):
        self.extend(self._backlogs.pop(host))


class VirtualLoop(asyncio.BaseEventLoop):
    """Jumps to the next timer where another loop would sleep."""

    def __init__(self, rng):
        super().__init__()
        self.now, self._rng, self._selector = 0.0, rng, self
        self._busy_until = {}
        self._hung = set()
        self._ready = ReadyQueue(self)
        self.tasks = []

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "nothing will ever happen again"
        self.now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def create_task(self, coroutine, **options):
        self.tasks.append(super().create_task(coroutine, **options))
        return self.tasks[-1]

    def run_for(self, seconds):
        self.call_at(self.now + seconds, self.stop)
        self.run_forever()

    def run_in_executor(self, executor, function, *args):
        """A step takes a while, and its effects may come at any point of it. An executor keeps its calls in order."""
        done = self.create_future()
        begins = max(self.time(), self._busy_until.get(executor, 0)) + 1e-6 + self._rng.random() / 200
        ends = self._busy_until[executor] = begins + self._rng.random() / 200

        def compute():
            if executor in self._hung:
                return
            try:
                result = function(*args)
            except Hang:
                self._hung.add(executor)
            else:
                self.call_at(ends, lambda: done.done() or done.set_result(result))

        self.call_at(begins, compute)
        return done


def rpc_error(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Network:
    def __init__(self, loop, rng):
        self.loop, self.rng = loop, rng
        self.hosts = {}  # by address
        self.calls = {}  # those that are open, in order
        self.heals_at = {}  # by the pair of names

    def dial(self, address, **options):
        return Channel(self, address)

    def delay(self):
        return self.rng.random() / 500 * self.rng.choice([1, 1, 1, 1, 1, 1, 10, 100])

    def cut(self, a, b, seconds):
        """Holds up their packets. If that outlasts gRPC's pings, their connections are dropped."""
        self.heals_at[frozenset((a, b))] = self.loop.now + seconds
        if seconds > PING_TIMEOUT_S:
            self.loop.call_later(PING_TIMEOUT_S, self.drop, a, b)

    def drop(self, *names):
        """Resets the connections that have all of `names` as ends. What was in flight is lost."""
        for call in [call for call in self.calls if call.ends.issuperset(names)]:
            call.reset()


class Channel:
    def __init__(self, network, address):
        self._network, self._address = network, address

    def stream_stream(self, path, **codecs):
        return partial(Call, self._network, self._address, path.rpartition("/")[2])

    def unary_unary(self, path, **codecs):
        async def ask(request, timeout=None):
            await asyncio.sleep(self._network.delay())
            if not (host := self._network.hosts[self._address]).alive:
                raise rpc_error(grpc.StatusCode.UNAVAILABLE, "connection refused")
            answer = _method(host, path.rpartition("/")[2])(request, None)
            # With no deadline, a frozen host holds it up.
            return await (answer if timeout else asyncio.shield(host.spawn(answer)))

        return ask

    async def close(self):
        pass


def _method(host, name):
    return next(getattr(servicer, name) for servicer in host.servicers if hasattr(servicer, name))


class Call:
    """A stream in both directions, as its client sees it."""

    def __init__(self, network, address, method, wait_for_ready=False):
        self._network, self._client, self._server = network, HOST.get(), network.hosts[address]
        self.ends = frozenset((self._client.name, self._server.name))
        self._requests, self._responses = asyncio.Queue(), asyncio.Queue()
        self._in_flight = {self._client: deque(), self._server: deque()}  # by sender
        self._end = None
        self._handler = None
        network.calls[self] = None
        if self._server.alive:
            self._send(self._client, partial(self._accept, method))
        else:
            self.reset()

    async def write(self, message):
        if self._end:
            raise asyncio.InvalidStateError
        self._send(self._client, partial(self._requests.put_nowait, copy(message)))

    async def read(self):
        message = await self._responses.get()
        if isinstance(message, Exception):
            raise message
        return message

    async def __aiter__(self):
        while (message := await self.read()) is not grpc.aio.EOF:
            yield message

    async def details(self):
        return str(self._end)

    def done(self):
        return self._end is not None

    def cancel(self):
        if not self._end:
            self._end = "cancelled"
            self._send(self._client, self.reset)

    def reset(self):
        self._network.calls.pop(self, None)
        self._finish(rpc_error(grpc.StatusCode.UNAVAILABLE, "connection reset"))
        if self._handler:
            self._handler.cancel()

    def _finish(self, end):
        if not self._end:
            self._end = end
            self._responses.put_nowait(end)

    def _accept(self, method):
        self._handler = self._server.spawn(self._handle(_method(self._server, method)))

    async def _handle(self, method):
        async def requests():
            while True:
                yield await self._requests.get()

        async def abort(code, details):
            raise rpc_error(code, details)

        end = "ok"
        try:
            async for response in method(requests(), SimpleNamespace(abort=abort)):
                self._send(self._server, partial(self._responses.put_nowait, copy(response)))
        except grpc.aio.AioRpcError as error:
            end = error
        self._send(self._server, partial(self._close, end))

    def _close(self, end):
        if end == "ok":
            self._responses.put_nowait(grpc.aio.EOF)
        self._finish(end)
        self.reset()

    def _send(self, sender, arrive):
        """In order, as over TCP."""
        network, queue = self._network, self._in_flight[sender]
        if sender.alive and self in network.calls:
            queue.append(arrive)
            when = max(network.loop.now, network.heals_at.get(self.ends, 0)) + network.delay()
            network.loop.call_at(when, self._arrive, queue, context=contextvars.Context())

    def _arrive(self, queue):
        if self in self._network.calls:
            queue.popleft()()
