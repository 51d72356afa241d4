"""The Compose files. docker-compose can check them alone, but to bring them up takes a Docker engine."""

import json
import secrets
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
import yaml
from testcontainers.compose import DockerCompose
from testcontainers.core.docker_client import get_docker_host

from support.answers import ask, assert_handed_off
from support.checkpoints import SMOL
from support.cluster import Router, wait_until

DOCKER = Path(__file__).parents[2] / "docker"
FILES = {"cpu": ["compose.yaml"], "cuda": ["compose.yaml", "compose.cuda.yaml"]}
PORTS = {"kvbaton": 8000, "jaeger": 16686, "prometheus": 9090, "grafana": 3000}
KEY = secrets.token_hex(16)


def resolved(files):
    arguments = [f"--file={file}" for file in files]
    command = ["docker-compose", *arguments, "config", "--format=json"]
    return json.loads(subprocess.run(command, cwd=DOCKER, check=True, stdout=subprocess.PIPE).stdout)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A Compose file that keeps the tests off the ports and the volume of a stack that the user has running."""
    file = tmp_path_factory.mktemp("compose") / "apart.yaml"
    services = "".join(f'  {name}: {{ports: !override ["127.0.0.1::{port}"]}}\n' for name, port in PORTS.items())
    file.write_text(f"name: kvbaton-test-{secrets.token_hex(4)}\nservices:\n{services}")
    return str(file)


@pytest.mark.parametrize(("device", "suffix"), [("cpu", ""), ("cuda", "-cuda")])
def test_the_files_are_valid_name_what_exists_and_publish_on_loopback_alone(device, suffix):
    services = resolved(FILES[device])["services"]
    assert services["kvbaton"]["image"] == f"kvbaton:{version('kvbaton')}{suffix}"
    build = services["kvbaton"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    for name, service in services.items():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert PORTS[name] in [port["target"] for port in service["ports"]]
        for volume in service.get("volumes", ()):
            if volume["type"] == "bind":
                assert yaml.safe_load(Path(volume["source"]).read_text())


@pytest.mark.parametrize("given", [{}, {"KVBATON_API_KEY": KEY}, {"KVBATON_ALLOW_ANONYMOUS": "1"}])
def test_the_server_gets_the_users_key_or_their_waiver_and_none_of_its_own(monkeypatch, given):
    names = ("KVBATON_API_KEY", "KVBATON_ALLOW_ANONYMOUS")
    for name in names:
        monkeypatch.setenv(name, given[name]) if name in given else monkeypatch.delenv(name, raising=False)
    environment = resolved(FILES["cpu"])["services"]["kvbaton"]["environment"]
    assert {name: environment[name] for name in names if environment.get(name) is not None} == given


def test_the_server_answers_to_the_name_that_prometheus_scrapes():
    [job] = yaml.safe_load((DOCKER / "prometheus.yaml").read_text())["scrape_configs"]
    name, _ = job["static_configs"][0]["targets"][0].split(":")
    assert f"--set=allowed_hosts={name}" in resolved(FILES["cpu"])["services"]["kvbaton"]["command"]


def test_the_stack_of_the_tests_shares_no_port_or_volume_with_the_users(apart):
    ours, theirs = resolved([*FILES["cpu"], apart]), resolved(FILES["cpu"])
    assert ours["volumes"]["cache"]["name"] != theirs["volumes"]["cache"]["name"]
    assert not any(port.get("published") for service in ours["services"].values() for port in service["ports"])


@pytest.fixture(scope="module", params=FILES)
def urls(request, apart):
    """Builds an image and brings it up with the other services. Gives each one's URL."""
    if not (get_docker_host() or Path("/var/run/docker.sock").exists()):
        pytest.skip("there is no Docker engine")
    if request.param == "cuda" and not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODEL", SMOL)
        patch.setenv("KVBATON_API_KEY", KEY)
        with DockerCompose(DOCKER, [*FILES[request.param], apart], build=True) as stack:
            yield {name: f"http://127.0.0.1:{stack.get_service_port(name, port)}" for name, port in PORTS.items()}


def get(url, **query):
    """Its JSON, or an empty dict while the service is starting or does not have it yet."""
    with suppress(httpx.HTTPError):
        return httpx.get(url, params=query, trust_env=False).raise_for_status().json()
    return {}


@pytest.mark.timeout(3600)
def test_jaeger_gets_one_trace_across_all_four_services(urls):
    router, trace = Router(urls["kvbaton"]), secrets.token_hex(16)
    router.http.headers["authorization"] = f"Bearer {KEY}"
    router.http.headers["traceparent"] = f"00-{trace}-{secrets.token_hex(8)}-01"
    assert "Paris" in ask(router, "The capital of France is", always_split=True).text
    assert_handed_off(router)

    def services():
        found = get(f"{urls['jaeger']}/api/v3/traces/{trace}").get("result", {}).get("resourceSpans", ())
        attributes = [attribute for spans in found for attribute in spans["resource"]["attributes"]]
        return {each["value"]["stringValue"] for each in attributes if each["key"] == "service.name"}

    expected = {f"kvbaton-{role}" for role in ("router", "ctx", "gen", "sidecar")}
    wait_until(lambda: services() == expected, "spans of every service")


@pytest.mark.timeout(3600)
def test_prometheus_has_the_metrics_and_rules_and_grafana_the_dashboard(urls):
    api = f"{urls['prometheus']}/api/v1"
    query = 'kvbaton_kv_pool_usage_ratio{role="gen"}'
    wait_until(lambda: get(f"{api}/query", query=query).get("data", {}).get("result"), "a scrape")
    assert get(f"{api}/rules")["data"]["groups"]
    wait_until(lambda: get(f"{urls['grafana']}/api/search", query="kvbaton"), "the dashboard")
