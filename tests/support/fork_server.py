"""Starts kvbaton's processes by `fork`, from servers that have already done their imports.

Imports are five sixths of what a tiny cluster takes to start, and the tests start hundreds of processes. So each role
has a server that imports what the role would, and forks a process for each command. From `__main__` on, that process
runs as any other. Only /proc can tell: its parent, command line and environment there are the server's.

    pytest --Forked--> server of `kvbaton` --fork--> serve --Forked--> server of `kvbaton_gen` --fork--> gen-0
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from fcntl import F_DUPFD, fcntl
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import connection
from pathlib import Path
from types import SimpleNamespace

# For each module that is run with `python -m`, what its server imports.
IMPORTS = {
    "kvbaton": ["kvbaton.cli.serve"],
    "kvbaton_router": ["kvbaton.cli", "kvbaton.telemetry.service", "kvbaton_router.app"],
    "kvbaton_ctx": ["kvbaton.cli", "kvbaton.telemetry.service", "kvbaton_ctx.service"],
    "kvbaton_gen": ["kvbaton.cli", "kvbaton.telemetry.service", "kvbaton_gen.service"],
    "kvbaton_sidecar": ["kvbaton.cli", "kvbaton.telemetry.service", "kvbaton_sidecar.service"],
    "kvbaton_engine.ranks": ["kvbaton_engine.ranks.follower"],
    "kvbaton_engine.grammar.hosting": ["kvbaton_engine.grammar.hosting", "kvbaton_engine.grammar.xgrammar_compiler"],
}
_MOST_BYTES, _MOST_DESCRIPTORS = 1 << 18, 16  # in a request
_HIGH_DESCRIPTOR = 512  # above any that a process is told to expect

# While the servers run, it has their sockets, and a file PARENT.CHILD for each process that they have forked.
folder = None


@contextmanager
def running():
    """A server costs next to nothing until its first command, since that is when it does its imports."""
    global folder
    # Libraries read these as they load, which here is before `kvbaton.runtime.process.run` has set them.
    env = {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"} | os.environ
    with tempfile.TemporaryDirectory(prefix="kvbaton-forks-", ignore_cleanup_errors=True) as name, ExitStack() as stack:
        for module in IMPORTS:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
                door.bind(f"{name}/{module}")
                door.listen()
                command = [sys.executable, "-P", __file__, name, module, str(door.fileno())]
                options = {"stdin": subprocess.PIPE, "pass_fds": [door.fileno()], "process_group": 0}
                stack.enter_context(subprocess.Popen(command, env=env, **options))
        folder = Path(name)
        try:
            yield
        finally:
            folder = None


def children(pid):
    """The running processes that `pid` has asked for."""
    return [int(file.suffix[1:]) for file in folder.glob(f"{pid}.*")] if folder else []


class Forked:
    """Takes the place of `subprocess.Popen` for `python -m MODULE`, which always gets a process group of its own."""

    def __init__(self, command, *, stdin, stdout=sys.stdout, stderr=sys.stderr, env=os.environ, pass_fds=(), **group):
        assert group in ({"process_group": 0}, {"start_new_session": True})
        descriptors = {1: stdout.fileno(), 2: stderr.fileno()} | {fd: fd for fd in pass_fds}
        if stdin != subprocess.DEVNULL:
            descriptors[0] = stdin
        request = {"command": command, "env": dict(env), "cwd": Path.cwd(), "fds": list(descriptors)}
        request["parent"] = os.getpid()
        self.command, self.returncode = command, None
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.connect(str(folder / command[command.index("-m") + 1]))
        socket.send_fds(self._line, [json.dumps(request, default=str).encode()], list(descriptors.values()))
        self.pid = int(self._line.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not connection.wait([self._line], timeout):
                raise subprocess.TimeoutExpired(self.command, timeout)
            self.returncode = int(self._line.recv(32, socket.MSG_PEEK))  # left for any other thread that waits
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._line.close()


def _serve(module, door):
    """Returns only in a process that it has forked, with the request. It ends when its input does."""
    signal.signal(signal.SIGCHLD, _reap)
    gc.disable()
    while sys.stdin not in connection.wait([sys.stdin, door]):
        for name in IMPORTS[module]:
            import_module(name)
        gc.freeze()
        line, _ = door.accept()
        with line:
            if not os.fork():
                door.close()
                return _fork_and_watch(line)
    os._exit(0)


def _reap(*_):
    """With `waitpid`, so that `time make test` counts what they used."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_watch(line):
    """Returns in the new process. This one stays to tell the caller the other's pid, and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    data, received, _, _ = socket.recv_fds(line, _MOST_BYTES, _MOST_DESCRIPTORS)
    request = json.loads(data)
    if not (pid := os.fork()):
        return request, received
    try:
        for fd in (1, 2, *received):
            os.close(fd)
        os.setpgid(pid, pid)
        (entry := folder / f"{request['parent']}.{pid}").touch()
        line.send(b"%d" % pid)
        _, status = os.waitpid(pid, 0)
        entry.unlink()
        line.send(b"%d" % os.waitstatus_to_exitcode(status))
    finally:  # the caller may have gone
        os._exit(0)


def _become(module, request, received):
    """Does what `exec` and the start of Python would have."""
    out_of_the_way = [fcntl(fd, F_DUPFD, _HIGH_DESCRIPTOR) for fd in received]
    for fd in received:
        os.close(fd)
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    for source, target in zip(out_of_the_way, request["fds"], strict=True):
        os.dup2(source, target)
        os.close(source)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.orig_argv = request["command"]
    sys.argv = sys.orig_argv[sys.orig_argv.index("-m") + 1 :]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    gc.enable()
    sys.modules.pop("sitecustomize", None)
    if find_spec("sitecustomize"):  # as `support.traps` has
        import_module("sitecustomize")

    forking = SimpleNamespace(**vars(subprocess) | {"Popen": Forked})
    import_module("kvbaton.runtime.supervisor").subprocess = forking
    # A grammar process is quick to start, unless it imports xgrammar, which brings torch and transformers.
    if module in ("kvbaton_ctx", "kvbaton_gen") and any("xgrammar" in argument for argument in sys.argv):
        import_module("kvbaton_engine.grammar.hosting.process").subprocess = forking
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    folder, module = Path(sys.argv[1]), sys.argv[2]
    _become(module, *_serve(module, socket.socket(fileno=int(sys.argv[3]))))
