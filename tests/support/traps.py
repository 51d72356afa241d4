"""Stops a real worker in a chosen step, so that a fault strikes at that moment however slow the machine is."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from support import trap_hooks
from support.answers import fold, stream
from support.cluster import is_alive, wait_until


class Traps:
    """For the workers that are started with `env`."""

    def __init__(self, folder):
        self._folder = folder
        shutil.copyfile(trap_hooks.__file__, folder / "sitecustomize.py")
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        # The hooks import numpy before the worker has limited its threads.
        self.env = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}

    def set(self, role, position, act="hold"):
        """The first step of a `role` worker to reach `position` will `hold` (as a long step), `hang` or `raise`.

        Or it will `break` the backend, whose every later pass then raises.
        """
        (self._folder / "new").write_text(f"{position} {act}")
        (self._folder / "new").rename(self._folder / role)

    def sprung(self, role):
        """Waits for a worker to be caught, and returns its pid."""
        [trap] = wait_until(lambda: list(self._folder.glob(f"{role}.*")), f"a {role} worker to reach the trap")
        return int(trap.suffix[1:])

    def run_on(self, role, position, act="hold"):
        """Lets a caught worker go, and waits until it is caught again at `position`."""
        held = self._folder / f"{role}.{self.sprung(role)}"
        self.set(role, position, act)
        held.unlink()
        self.sprung(role)

    def release(self, *roles):
        for role in roles or ("ctx", "gen"):
            for trap in self._folder.glob(f"{role}*"):
                trap.unlink(missing_ok=True)

    def passes(self, rank):
        """For each pass that a rank such as `ctx-0.1` has begun, the positions at which its spans start."""
        file = self._folder / f"passes-of-{rank}"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    @contextmanager
    def slowed(self, rank):
        """The next pass of that rank lasts as long as the `with`."""
        (trap := self._folder / f"slow-{rank}").touch()
        try:
            yield
        finally:
            trap.unlink()

    def catch_stream(self, router, prompt, act="hold", **fields):
        """Starts a stream that gen stops at its tenth token. Returns that gen's pid, and what reads to the end."""
        self.set("gen", len(prompt) + 10, act)
        chunks = stream(router, prompt, **fields)
        first = next(chunks)
        return self.sprung("gen"), lambda: fold([first, *chunks])


@contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        if is_alive(process):
            process.resume()


def grpc_health(address, service=""):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=30)
        except grpc.RpcError as error:
            return error.code().name
    return HealthCheckResponse.ServingStatus.Name(answer.status)


@contextmanager
def under_load(work, clients=3):
    """Each client calls `work(0)`, `work(1)` and so on. Yields a function that waits for ten more calls to end."""
    over, done, numbers = Event(), [], count()

    def client():
        while not over.wait(0.05):
            done.append(work(next(numbers)))

    def go_on():
        goal = len(done) + 10
        wait_until(lambda: len(done) >= goal or any(each.done() for each in running), "ten more answers")

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            over.set()
    for each in running:
        each.result()
