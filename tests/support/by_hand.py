"""A cluster with no `kvbaton serve` over it: each process can differ from the others, and stays dead if killed."""

from contextlib import ExitStack, suppress

import httpx

from support.cluster import Process, Router, free_port, wait_until


class ByHand(Router, ExitStack):
    """Starts a router. `start` then adds workers, named like `ctx-0`; each process is in `processes` by its name."""

    def __init__(self, model, config=None, ctx=1, gen=1):
        ExitStack.__init__(self)
        self.model, self.processes = model, {}
        counts = {"ctx": ctx, "gen": gen}
        self.addresses = {f"{role}-{i}": f"127.0.0.1:{free_port()}" for role in counts for i in range(counts[role])}
        self.config = {"kv_cache_config": {"max_tokens": 4096}, "port": free_port(), "grpc_port": free_port()}
        self.config |= config or {}
        for role, section in (("ctx", "context_servers"), ("gen", "generation_servers")):
            urls = [address for name, address in self.addresses.items() if name.startswith(role)]
            self.config[section] = self.config.get(section, {}) | {"num_instances": len(urls), "urls": urls}
        Router.__init__(self, f"http://127.0.0.1:{self.config['port']}")
        self.grpc_address = f"127.0.0.1:{self.config['grpc_port']}"

    def __enter__(self):
        self.processes["router"] = self.enter_context(Process("router", self.model, config=self.config))
        return self

    def start(self, name, model=None, env=None, **config):
        """Starts a worker and its sidecar, with a model, environment and top-level keys of their own."""
        self.start_sidecar(name, env)
        self.start_worker(name, model, env, **config)

    def start_worker(self, name, model=None, env=None, **config):
        role, index = name.split("-")
        worker = Process(role, model or self.model, "--index", index, config=self.config | config, env=env)
        self.processes[name] = self.enter_context(worker)

    def start_sidecar(self, name, env=None):
        self.processes[f"{name} sidecar"] = self.enter_context(Process("sidecar", self.addresses[name], env=env))

    def wait_for(self, name, **fields):
        """Waits until /cluster_info says these things of a worker, and returns all that it says."""

        def matches():
            with suppress(httpx.TransportError):
                worker = self.worker(name)
                return worker if all(want in str(worker[key]) for key, want in fields.items()) else None

        return wait_until(matches, 120, f"{name} to show {fields}")
