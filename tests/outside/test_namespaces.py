"""The chart's pods as local processes, each pod in a network namespace of its own, with NIXL over TCP between them."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from kvbaton.kv.shared_memory import attach
from kvbaton.net.credentials import Tls
from kvbaton.v1.transfer_pb2 import TRANSPORT_NIXL, AttachRequest
from support.answers import ask, assert_handed_off, fold, ids, mixed_requests, one_by_one, stream, together, total
from support.chart import render, selects
from support.cluster import KVBATON, PATIENCE_S, PREDICTABLE, Cluster, Process, Router, wait_until
from support.network import NO_SUCH_NAME, SERVER_FAILURE, Host, cut, own_network, run
from support.pods import Node
from support.traps import Traps, under_load

TOKEN_BYTES = 256  # of the tiny model's KV
CONFIG = PREDICTABLE | {"model": "/models", "kv_cache_config": {"max_tokens": 8192}, "router": {"type": "round_robin"}}
LONG = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module", autouse=True)
def fork_servers():
    """None, as what they fork would be in their network and not in the tests'."""


@pytest.fixture(scope="module")
def reference(tiny):
    """One plain worker. It is reached on loopback, so it starts within the tests' network."""
    with own_network(), Cluster(tiny, {"context_servers": {"num_instances": 0}}) as plain:
        yield plain


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def release(reference, tiny, traps, tmp_path_factory):
    """The default values, but for the model. Each test leaves it with one pod of each role."""
    hooks = {
        "env": traps.env | {"PYTHONPATH": "/traps"},
        "volumes": [{"name": "traps", "persistentVolumeClaim": {"claimName": "traps"}}],
        "volumeMounts": [{"name": "traps", "mountPath": "/traps"}],
    }
    values = {
        "config": CONFIG | {"cache_transceiver_config": {"kv_transfer_timeout_ms": 6000}},
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "gen": {"pod": hooks},
    }
    claims = {"models": tiny, "traps": traps.env["PYTHONPATH"].partition(":")[0]}
    with Node(tmp_path_factory.mktemp("pods"), render(values), claims=claims) as node, showing_logs(node):
        node.start("router", "ctx", "gen")
        yield node


@pytest.fixture
def node(release, traps):
    yield release
    traps.release()
    print(release.logs())


@pytest.fixture
def router(node):
    router = Router(f"http://{node.pod('router').address(8000)}")
    router.http.headers["authorization"] = f"Bearer {node.secrets['kvbaton-api']['keys'].decode()}"
    wait_for_workers(router, node.pod("ctx"), node.pod("gen"))
    return router


@contextmanager
def showing_logs(node):
    try:
        yield
    except BaseException:
        print(node.logs())
        raise


def wait_for_workers(router, *pods):
    """Until the router has these and no others, all ready."""
    expected = {pod.address(8001): "ready" for pod in pods}
    wait_until(lambda: {each["address"]: each["state"] for each in router.workers()} == expected, expected)


def worker_at(router, pod):
    [worker] = [worker for worker in router.workers() if worker["address"] == pod.address(8001)]
    return worker


def admits(node, caller, pod, port):
    """What the pod's NetworkPolicy says, of those rules that select pods."""
    policies = [each["spec"] for each in node.objects["NetworkPolicy"].values()]
    [policy] = [each for each in policies if selects(each["podSelector"]["matchLabels"], pod.labels)]
    rules = [rule for rule in policy["ingress"] if "ports" not in rule or {"port": port} in rule["ports"]]
    peers = [peer for rule in rules for peer in rule.get("from", [{"podSelector": {"matchLabels": {}}}])]
    return any(selects(peer["podSelector"]["matchLabels"], caller.labels) for peer in peers if "podSelector" in peer)


def assert_exact_over_the_wire(node, router, reference):
    sent, prompt = node.pod("ctx").bytes_sent(), ids(1000, "over the wire")
    assert ask(router, prompt) == ask(reference, prompt)
    assert node.pod("ctx").bytes_sent() - sent > total(router, "kv_bytes_received") == len(prompt) * TOKEN_BYTES
    assert [worker["transport"] for worker in router.workers()] == ["nixl", "nixl"]
    assert_handed_off(router)
    assert set(node.pod("ctx").listening_at()) == {node.pod("ctx").ip}


def assert_probed_and_scraped(node):
    for pod in map(node.pod, ("router", "ctx", "gen")):
        pod.main.wait_for("readinessProbe")
        assert all(container.passes("livenessProbe") for container in pod.containers)
        ports = node.objects["Service"][f"kvbaton-{pod.role}"]["spec"]["ports"]
        urls = [f"http://{pod.address(port['port'])}/metrics" for port in ports if port["name"] != "grpc"]
        pages = [httpx.get(url, timeout=30, trust_env=False).raise_for_status().text for url in urls]
        assert len(pages) == len(pod.containers) and all("kvbaton_" in page for page in pages)
        if scaler := node.objects.get("HorizontalPodAutoscaler", {}).get(f"kvbaton-{pod.role}"):
            assert f"\n{scaler['spec']['metrics'][0]['pods']['metric']['name']}{{" in pages[0]


def test_the_charts_pods_give_an_exact_answer_with_kv_that_crossed_the_wire(node, router, reference):
    assert_exact_over_the_wire(node, router, reference)
    assert_probed_and_scraped(node)


def test_the_router_wants_the_key_that_the_chart_made(router):
    assert router.http.get("/v1/models").status_code == 200
    assert router.http.get("/v1/models", headers={"authorization": "Bearer another"}).status_code == 401


def test_the_network_policies_admit_the_calls_that_are_made_and_no_stranger_to_the_kv(node, router):
    ask(router, ids(40, "policy"))
    pods = {pod.ip: pod for pod in node.pods}
    calls = [(pods[ip], pod, port) for pod in node.pods for ip, port in pod.callers() if ip in pods and ip != pod.ip]
    assert all(admits(node, *call) for call in calls)
    of_ucx = [(pod, port) for _, pod, port in calls if port not in (8001, 8100)]
    assert of_ucx and not any(admits(node, node.pod("router"), *call) for call in of_ucx)


@pytest.mark.parametrize(
    ("host", "devices", "expected"),
    [("10.9.0.1", None, {"10.9.0.1"}), ("10.8.0.1", None, {"10.8.0.1"}), ("10.9.0.1", "lo", {"10.9.0.1", "127.0.0.1"})],
    ids=["own", "bridge", "told"],
)
async def test_nixl_listens_only_on_the_interface_of_its_sidecars_address(
    reference, monkeypatch, host, devices, expected
):
    monkeypatch.setenv("UCX_NET_DEVICES", devices) if devices else monkeypatch.delenv("UCX_NET_DEVICES")
    with Host(4) as machine, TemporaryDirectory() as folder:
        for command in (
            "link add eth1 up type veth peer name plug",
            "address add 10.9.0.1/24 dev eth1",
            "link add br0 up type bridge",
            "address add 10.8.0.1/24 dev br0",
            "link set plug up master br0",
        ):
            run(f"ip {command}", *machine.enter)
        sidecar = Process("sidecar", f"{host}:8001", "--socket", socket := Path(folder, "socket"))
        sidecar.command = [*machine.enter, *KVBATON]
        with sidecar, closing(await attach(socket, AttachRequest(pool_bytes=4096, transport=TRANSPORT_NIXL))):
            assert len(machine.listening_at()) > 1  # gRPC's and NIXL's
            assert set(machine.listening_at()) == expected


def test_workers_are_added_and_removed_by_dns_under_load_with_no_failed_request(node, router, reference):
    requests = mixed_requests(12, seed=1)
    expected, old = one_by_one(reference, requests), [node.pod("ctx"), node.pod("gen")]

    def work(number):
        assert ask(router, **requests[number % 12]) == expected[number % 12]

    with under_load(work, clients=2) as go_on:
        new = node.start("ctx", "gen")
        wait_for_workers(router, *old, *new)
        go_on()
        assert worker_at(router, new[0])["prompt_tokens_computed"] and worker_at(router, new[1])["kv_bytes_received"]
        for pod in old:
            node.pods.remove(pod)
        wait_for_workers(router, *new)
        for pod in old:
            pod.main.terminate()
        for pod in old:
            pod.wait_stopped()
    assert_handed_off(router)


@pytest.mark.parametrize(("error", "complaint"), [(SERVER_FAILURE, "keeping the gen"), (NO_SUCH_NAME, "names no gen")])
def test_an_outage_of_dns_drops_no_worker(node, router, reference, error, complaint):
    log = node.pod("router").main
    before, workers = len(log.log), [worker["id"] for worker in router.workers()]
    node.dns.error = error
    try:
        wait_until(lambda: complaint in log.log[before:])
        assert ask(router, ids(40, error)) == ask(reference, ids(40, error))
        assert [worker["id"] for worker in router.workers()] == workers
    finally:
        node.dns.error = 0


def test_a_deleted_pod_hands_over_its_stream_after_it_has_left_dns(node, router, reference, traps):
    old, prompt = node.pod("gen"), ids(200, "drain")
    _, finish = traps.catch_stream(router, prompt, **LONG)
    old.main.terminate()
    wait_until(lambda: not old.main.passes("readinessProbe"))
    assert all(container.passes("livenessProbe") for container in old.containers)
    node.pods.remove(old)
    [new] = node.start("gen")
    wait_for_workers(router, node.pod("ctx"), new)
    traps.release()
    assert finish() == ask(reference, prompt, **LONG)
    assert worker_at(router, new)["prompt_tokens_computed"] < 32  # all but a part of a block came as KV
    old.wait_stopped()


def test_a_link_that_is_cut_in_a_transfer_changes_no_answer_and_is_used_again(node, router, reference):
    ctx, gen = node.pod("ctx"), node.pod("gen")
    [sidecar], prompts = gen.sidecars, [ids(length, f"cut {length}") for length in (2000, 40, 50)]
    before = worker_at(router, gen)
    with ThreadPoolExecutor() as threads, ctx.slowed("1mbit"):  # so the first prompt's KV needs four seconds
        sent, reply = ctx.bytes_sent(), threads.submit(ask, router, prompts[0])
        wait_until(lambda: ctx.bytes_sent() > sent + 50_000)
        with cut(ctx, gen):
            assert reply.result() == ask(reference, prompts[0])
            # Only its end stops NIXL's bytes from landing. The kubelet then starts another.
            assert sidecar.popen.wait(PATIENCE_S) == 1
            sidecar.start()
            assert ask(router, prompts[1]) == ask(reference, prompts[1])
    wait_until(lambda: not worker_at(router, gen)["detail"], "the new sidecar")
    assert ask(router, prompts[2]) == ask(reference, prompts[2])
    after = worker_at(router, gen)
    assert after["handoffs_failed"] - before["handoffs_failed"] == 2
    assert after["kv_bytes_received"] - before["kv_bytes_received"] == len(prompts[2]) * TOKEN_BYTES
    router.wait_clean()


def test_an_anonymous_router_passes_its_probes_and_answers_to_the_charts_names_alone(reference, tiny, tmp_path):
    values = {
        "allowAnonymous": True,
        "config": CONFIG | {"allowed_hosts": "balancer.example"},
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "ingress": {"enabled": True, "host": "llm.example"},
    }
    # Over IPv6, since `release` has the one name server for IPv4.
    with Node(tmp_path, render(values), 6, claims={"models": tiny}) as node, showing_logs(node):
        [pod] = node.start("router")
        router = Router(f"http://{pod.address(8000)}")

        def status(host):
            return router.http.get("/cluster_info", headers={"host": f"{host}:8000"}).status_code

        services = ["kvbaton", "kvbaton.default", "kvbaton.default.svc", "kvbaton.default.svc.cluster.local"]
        for host in (*services, "llm.example", "balancer.example", f"[{pod.ip}]", "127.0.0.1"):
            assert status(host) == 200, host
        assert status("kvbaton.default.svc.other.example") == 403
        assert httpx.get(f"http://{pod.address(9400)}/metrics", trust_env=False).status_code == 200


def test_tp2_and_pp2_across_hosts_then_a_lost_host_and_a_deleted_pod(reference, tiny, tmp_path):
    splits = {"context_servers": {"tensor_parallel_size": 2}, "generation_servers": {"pipeline_parallel_size": 2}}
    values = {
        "config": CONFIG | splits | {"num_hosts": 2},
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "gen": {"interface": "eth0"},
    }
    with Node(tmp_path, render(values), 6, claims={"models": tiny}) as node, showing_logs(node):
        ctx, gen = node.create_group("ctx"), node.create_group("gen")
        for pod in (*ctx, *gen):
            pod.start_main()
        router = Router(f"http://{node.start('router')[0].address(8000)}")
        router.http.headers["authorization"] = f"Bearer {node.secrets['kvbaton-api']['keys'].decode()}"
        wait_for_workers(router, ctx[0], gen[0])
        requests = mixed_requests(4, seed=2)
        assert together(router, requests) == one_by_one(reference, requests)
        assert_handed_off(router)
        assert [worker["transport"] for worker in router.workers()] == ["nixl", "nixl"]

        pods = {pod.ip: pod for pod in node.pods}
        calls = [(pods[ip], pod, port) for pod in node.pods for ip, port in pod.callers() if ip in pods]
        assert all(admits(node, *call) for call in calls)
        for pod in (ctx[1], gen[1]):
            assert pod.main.passes("readinessProbe") and set(pod.listening_at()) == {pod.ip}
            assert not admits(node, node.pod("router"), pod, 8001)

        # One of ctx's hosts falls silent. Both of them end, and the prompt that was sent there is computed by gen.
        with cut(*ctx):
            assert ask(router, ids(60, "lost")) == ask(reference, ids(60, "lost"))
            assert [pod.main.popen.wait(PATIENCE_S) for pod in ctx] == [1, 1]
        assert "it lost its leader" in ctx[1].main.log and "Traceback" not in node.logs()

        # A pod that is told to stop drains its whole worker first.
        chunks = stream(router, ids(9, "drain"), **LONG)
        first = next(chunks)
        gen[1].main.terminate()
        assert fold([first, *chunks]) == ask(reference, ids(9, "drain"), **LONG)
        assert [pod.main.popen.wait(PATIENCE_S) for pod in gen] == [0, 0]
        assert "draining" in gen[0].main.log


def test_everything_on_over_ipv6(reference, tiny, tmp_path):
    """Keys, mutual TLS inside and out, two ranks on gen, and a ctx that starts its own sidecar."""
    tls = Tls(cert := tmp_path / "cert.pem", tmp_path / "key.pem", cert)
    issue = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=kvbaton -addext"
    names = "subjectAltName=DNS:kvbaton,DNS:kvbaton.default.svc"
    subprocess.run([*issue.split(), names, "-out", tls.cert, "-keyout", tls.key], check=True, capture_output=True)
    files = dict(zip(("ca.crt", "tls.key", "tls.crt"), tls.pem(), strict=True))
    secrets = {"hub": {"token": b"hf_x"}, "api-keys": {"keys": b"sk-1,sk-2"}, "cluster-secret": {"secret": b"hush\n"}}
    secrets |= {"api-tls": files, "cluster-tls": files}
    (cache := tmp_path / "cache").mkdir()

    config = CONFIG | {"generation_servers": {"tensor_parallel_size": 2}}
    values = {"config": config, "tls": {"api": {"mutual": True}}, "ingress": {"enabled": False}}
    objects, merged = (render(values | {"sidecar": {"inWorker": on}}, "production") for on in (False, True))
    for kind in ("Deployment", "Service"):
        objects[kind]["kvbaton-ctx"] = merged[kind]["kvbaton-ctx"]

    with Node(tmp_path, objects, 6, secrets, {"models": tiny, "kvbaton-cache": cache}) as node, showing_logs(node):
        _, *workers = node.start("router", "ctx", "gen")
        router, trust = Router(f"https://{node.pod('router').address(8000)}"), tls.context()
        trust.check_hostname = False  # this process has not the pods' resolver
        with httpx.Client(base_url=router.url, verify=trust, timeout=120, trust_env=False) as router.http:
            assert router.http.get("/v1/models").status_code == 401
            router.http.headers["authorization"] = "Bearer sk-2"
            wait_for_workers(router, *workers)
            assert_exact_over_the_wire(node, router, reference)
        assert_probed_and_scraped(node)
        assert "Every token and every logprob bit is the same" in node.helm_test()
