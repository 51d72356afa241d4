"""`kvbaton serve`: a whole cluster on this host."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

from kvbaton.cli import preflight
from kvbaton.cli.ports import Ports
from kvbaton.cli.sidecars import sidecar_children
from kvbaton.config import ClusterConfig
from kvbaton.config.source import as_overrides
from kvbaton.kv.shared_memory import allocate
from kvbaton.model.hub import fetch_model
from kvbaton.net.credentials import API_KEY, CLUSTER_SECRET, Keys, Tls, client_tls
from kvbaton.net.http_client import Api, LocalApi
from kvbaton.net.rpc import join_address
from kvbaton.runtime.launch import CORES_FILE_BYTES, ROUTER_SOCKET_VARIABLE, role_command, socket_path
from kvbaton.runtime.supervisor import Child, Supervisor
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import scrape_group

log = logging.getLogger(__name__)

_POLL_S = 0.1
_PROGRESS_EVERY_S = 1.0


async def serve(config: ClusterConfig, on_ready: Callable[[ClusterConfig], None] | None = None) -> None:
    """Runs a cluster until it is stopped. The quick checks come first: ports, then the architecture, then downloads.

    `on_ready`, if given, is called instead of printing the greeting. It gets the config with the ports that were
    picked.
    """
    if refusal := preflight.why_not_on_one_host(config):
        raise SetupError(refusal)
    access = preflight.check_settings(config)
    share_a_secret()
    router_socket = socket_path(f"{os.getpid()}-router")
    os.environ[ROUTER_SOCKET_VARIABLE] = str(router_socket)
    api = LocalApi(router_socket)
    with Ports() as ports, scrape_group.created(), ExitStack() as cleanup:
        cleanup.callback(router_socket.unlink, missing_ok=True)
        config = preflight.with_addresses(config, ports)
        await asyncio.to_thread(preflight.check_models, config, partial(fetch_model, weights=False))
        config = await asyncio.to_thread(preflight.with_folders, config, fetch_model)

        async def until_ready() -> None:
            await _wait_for_workers(api)
            if on_ready:
                on_ready(config)
            else:
                print(_greeting(config, access.tls), flush=True)

        supervisor = Supervisor(config.freeze_timeout_ms / 1000)
        await supervisor.run(_children(config, cleanup), until_ready)


def share_a_secret() -> None:
    """Makes a cluster secret for the children to inherit, unless the user has set one."""
    if not Keys.read(CLUSTER_SECRET):
        os.environ[CLUSTER_SECRET] = secrets.token_urlsafe(32)


def _children(config: ClusterConfig, cleanup: ExitStack) -> list[list[Child]]:
    """The router, the workers, and their sidecars."""
    settings = [argument for override in as_overrides(config) for argument in ("--set", override)]
    places = [(role, index, url) for role in ("ctx", "gen") for index, url in enumerate(config.section(role).urls)]
    cores = allocate(CORES_FILE_BYTES)
    cleanup.callback(os.close, cores)

    workers, sidecars = [], []
    *first_gpus, ranks = accumulate((config.section(role).ranks for role, _, _ in places), initial=0)
    for (role, index, url), first_gpu in zip(places, first_gpus, strict=True):
        name = f"{role}-{index}"
        socket = socket_path(f"{os.getpid()}-{name}")
        own = [f"--index={index}", f"--socket={socket}", f"--workers-on-host={len(places)}", f"--cores-fd={cores}"]
        own += [f"--first-gpu={first_gpu}", f"--ranks-on-host={ranks}"]
        workers.append(Child(name, [*role_command(role), *own, *settings], descriptors=[cores]))
        sidecars += sidecar_children(name, url, socket, config.section(role).ranks, cleanup)
    return [[Child("router", [*role_command("router"), *settings])], workers, sidecars]


async def _wait_for_workers(api: Api) -> None:
    """Logs what the workers are doing, until the router sees them all ready."""
    shown, next_report = "", time.monotonic() + _PROGRESS_EVERY_S
    while True:
        await asyncio.sleep(_POLL_S)
        try:
            workers = (await asyncio.to_thread(api.get, "/cluster_info"))["workers"]
        except SetupError:  # the router is not listening yet
            continue
        if not (pending := [worker for worker in workers if worker["state"] != "ready"]):
            return
        for worker in pending:
            if worker["state"] == "down" and worker["pids"]:  # it runs, and has given up or been refused
                raise SetupError(f"{worker['id']} could not start: {worker['detail']}")
        # A worker with no pid has yet to answer, and its detail is only the router's failure to connect.
        report = "; ".join(f"{w['id']}: {(w['pids'] and w['detail']) or 'starting'}" for w in pending)
        if report != shown and time.monotonic() >= next_report:
            log.info("%s", report)
            shown, next_report = report, time.monotonic() + _PROGRESS_EVERY_S


def _host(config: ClusterConfig) -> str:
    """Where a client on this host finds the router."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.hostname, config.hostname)


def _curl_credentials(tls: Tls | None) -> str:
    """curl's options for the API key and TLS. The shell looks the key up, so that it is never printed."""
    options = ""
    if API_KEY in os.environ:
        options += f' -H "Authorization: Bearer ${{{API_KEY}%%,*}}"'
    elif file := os.environ.get(f"{API_KEY}_FILE"):
        options += f""" -H "Authorization: Bearer $(LC_ALL=C grep -aom1 '[!-~][!-~]*' {shlex.quote(file)})\""""
    if tls:
        options += f" --cacert {shlex.quote(str((client_tls() or Tls()).ca or tls.cert))}"
    if tls and tls.ca:
        options += ' --cert "$KVBATON_TLS_CLIENT_CERT" --key "$KVBATON_TLS_CLIENT_KEY"'
    return options


def _greeting(config: ClusterConfig, tls: Tls | None) -> str:
    url = f"{'https' if tls else 'http'}://{join_address(_host(config), config.port)}"
    name = config.model_names[0]
    body = json.dumps({"model": name, "prompt": "The capital of France is", "max_tokens": 16})
    curl = shlex.join(["curl", f"{url}/v1/completions", "-H", "Content-Type: application/json", "-d", body])
    ctx, gen = config.context_servers.num_instances, config.generation_servers.num_instances
    return (
        f"\nkvbaton is serving {name} on {ctx} ctx and {gen} gen. Ctrl-C stops it.\n"
        f"  OpenAI API  {url}/v1\n"
        f"  gRPC        {join_address(_host(config), config.grpc_port)}\n"
        f"  Chat        kvbaton chat --url {url}\n"
        f"\n{curl}{_curl_credentials(tls)}\n"
    )
