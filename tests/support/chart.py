"""The Helm chart, and a real Kubernetes API server on loopback to install it in. Nothing runs its pods there."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import yaml

from support.cluster import free_port, wait_until

CHART = Path(__file__).parents[2] / "helm" / "kvbaton"
EXAMPLES = CHART.parent / "examples"


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """`values` go over those of any `-f` among the arguments. It knows no cluster but that of `kubeconfig`."""
    command = ["helm", *map(str, arguments), *([] if values is None else ["-f", "-"])]
    with TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run(command, env=env, input=json.dumps(values), capture_output=True, text=True, timeout=240)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def render(values=None, example=None, release="kvbaton"):
    """The chart's objects, by kind and then by name."""
    files = ["-f", EXAMPLES / f"{example}.yaml"] if example else []
    objects = {}
    for each in filter(None, yaml.safe_load_all(helm("template", release, CHART, *files, values=values))):
        objects.setdefault(each["kind"], {})[each["metadata"]["name"]] = each
    return objects


def selects(selector, labels):
    return selector.items() <= labels.items()


class ApiServer(ExitStack):
    """kube-apiserver and its etcd. `http` is an administrator's client."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=self.kubeconfig)

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def create(self, path, body, **query):
        response = self.http.post(path, json=body, params=query)
        assert response.status_code == 201, response.text

    def _start(self):
        folder, token, port = self._folder, secrets.token_hex(16), free_port()
        cert, key = folder / "cert.pem", folder / "key.pem"
        issue = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([*issue.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._run(
            "etcd",
            data_dir=folder / "data",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = self._run(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=cert,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            endpoint_reconciler_type="none",
            watch_cache="false",
            # Each would wait for a controller, and none runs here.
            disable_admission_plugins="ServiceAccount,StorageObjectInUseProtection",
        )
        url = f"https://127.0.0.1:{port}"
        kubeconfig = {
            "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": str(cert)}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        trust, headers = ssl.create_default_context(cafile=cert), {"authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, verify=trust, headers=headers, timeout=60, trust_env=False)
        self.http = self.enter_context(client)

        def ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait_until(ready, "the API server")

    def _run(self, program, **flags):
        command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        with (self._folder / f"{program}.log").open("wb") as log:
            popen = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        self.callback(popen.kill)
        return popen
