"""A cluster with no `kvbaton serve` over it: each process can differ from the others, and stays dead if killed."""

from contextlib import ExitStack, contextmanager

from support.cluster import PATIENT, PREDICTABLE, Process, Router, free_port


class ByHand(Router, ExitStack):
    """Starts a router. `start` then adds workers, named like `ctx-0`; each process is in `processes` by its name."""

    def __init__(self, model, config=None, ctx=1, gen=1, env=None):
        """`env` is for every process."""
        ExitStack.__init__(self)
        self.model, self.processes, self._stacks = model, {}, {}
        self._env = env or {}
        counts = {"ctx": ctx, "gen": gen}
        self.addresses = {f"{role}-{i}": f"127.0.0.1:{free_port()}" for role in counts for i in range(counts[role])}
        self.config = {"kv_cache_config": {"max_tokens": 4096}, "port": free_port(), "grpc_port": free_port()}
        self.config |= PATIENT | PREDICTABLE | (config or {})
        for role, section in (("ctx", "context_servers"), ("gen", "generation_servers")):
            urls = [address for name, address in self.addresses.items() if name.startswith(role)]
            self.config[section] = self.config.get(section, {}) | {"num_instances": len(urls), "urls": urls}
        Router.__init__(self, f"http://127.0.0.1:{self.config['port']}")
        self.grpc_address = f"127.0.0.1:{self.config['grpc_port']}"

    def __enter__(self):
        self._run("router", Process("router", self.model, config=self.config, env=self._env))
        return self

    def start(self, name, model=None, env=None, **config):
        """Starts a worker and its sidecar, with a model, environment and top-level keys of their own."""
        self.start_sidecar(name, env)
        self.start_worker(name, model, env, **config)

    def start_worker(self, name, model=None, env=None, options=(), **config):
        (role, index), env = name.split("-"), self._env | (env or {})
        worker = Process(role, model or self.model, "--index", index, *options, config=self.config | config, env=env)
        self._run(name, worker)

    def start_sidecar(self, name, env=None):
        self._run(f"{name} sidecar", Process("sidecar", self.addresses[name], env=self._env | (env or {})))

    def stop(self, name):
        """Ends a process with SIGTERM, if it runs. So does starting another of its name."""
        if self.processes.pop(name, None):
            self._stacks.pop(name).close()

    @contextmanager
    def another_router(self, env=None, **config):
        """A second router over the same workers, with variables and keys of its own. Its `process` is a Process."""
        config = self.config | {"port": free_port(), "grpc_port": free_port()} | config
        router = Router(f"http://127.0.0.1:{config['port']}")
        router.grpc_address = f"127.0.0.1:{config['grpc_port']}"
        with Process("router", self.model, config=config, env=self._env | (env or {})) as router.process:
            yield router

    def _run(self, name, process):
        self.stop(name)
        self._stacks[name] = self.enter_context(ExitStack())
        self.processes[name] = self._stacks[name].enter_context(process)
