"""Runs the rendered chart's pods as local processes, with their own arguments, environment, volumes and probes.

A pod is a host of support.network. A container is a bubblewrap sandbox with the user and the read-only root that it
asks for, in which this checkout stands in for the image. Resources and network policies are not enforced.
"""

import base64
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from support.chart import selects
from support.cluster import KVBATON, PATIENCE_S, wait_until
from support.network import Host, NameServer

DOMAIN = "default.svc.cluster.local"
_CHECKOUT = Path(__file__).parents[2]
_IMAGE = [
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/sys",
    "/etc/ld.so.cache",
    sys.prefix,
    sys.base_prefix,
    _CHECKOUT,
    *sys.path,
]
# In a process of its own, since gRPC's threads in this one may be in the namespace that it started in.
_PROBER = """
import sys
from support.traps import grpc_health
for line in sys.stdin:
    print(grpc_health(*line.split()), flush=True)
"""


class Node(ExitStack):
    """For use in `own_network`. `secrets` are {name: {key: bytes}}, and `claims` are {name: folder}."""

    def __init__(self, folder, objects, version=4, secrets=None, claims=None):
        super().__init__()
        self.folder, self.objects, self.version, self.claims = folder, objects, version, claims or {}
        self.secrets = dict(secrets or {})
        for name, secret in objects.get("Secret", {}).items():
            self.secrets[name] = {key: base64.b64decode(value) for key, value in secret["data"].items()}
        self.pods = []  # those that DNS names
        self.started = []
        self._leaders = {}  # by their own names in DNS
        self.dns = self.enter_context(NameServer(version, self._addresses))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": _CHECKOUT / "tests"}
        self._prober = self.enter_context(subprocess.Popen([sys.executable, "-c", _PROBER], **pipes))

    def template(self, role):
        return self.objects["Deployment"][f"kvbaton-{role}"]["spec"]["template"]

    def start(self, *roles):
        """A new pod of each role. Returns them once they have passed their start-up probes."""
        pods = [self.create(self.template(role)) for role in roles]
        for pod in pods:
            pod.start_main()
        for pod in pods:
            pod.main.wait_for("startupProbe")
        return pods

    def create_group(self, role):
        """A replica of that role's LeaderWorkerSet, with the variables and the name that its controller gives."""
        spec = self.objects["LeaderWorkerSet"][group := f"kvbaton-{role}-group"]["spec"]["leaderWorkerTemplate"]
        name = f"{group}-{len(self._leaders)}.{group}"
        pods = [
            self.create(template, {"LWS_LEADER_ADDRESS": f"{name}.default", "LWS_WORKER_INDEX": str(index)})
            for index, template in enumerate([spec["leaderTemplate"], *[spec["workerTemplate"]] * (spec["size"] - 1)])
        ]
        self._leaders[f"{name}.{DOMAIN}"] = pods[0]
        return pods

    def create(self, template, env=None):
        pod = self.enter_context(Pod(self, template, env or {}))
        self.pods.append(pod)
        self.started.append(pod)
        return pod

    def pod(self, role):
        [pod] = [pod for pod in self.pods if pod.role == role]
        return pod

    def helm_test(self):
        pod = self.create(self.objects["Pod"]["kvbaton-test"])
        pod.start_main()
        assert pod.main.popen.wait(PATIENCE_S) == 0, pod.main.log
        return pod.main.log

    def health(self, address, service):
        print(address, service, file=self._prober.stdin, flush=True)
        return self._prober.stdout.readline().strip()

    def logs(self):
        return "\n".join(f"--- {c.name} at {pod.ip}\n{c.log[-3000:]}" for pod in self.started for c in pod.containers)

    def _addresses(self, name):
        """Every Service is taken as headless, as there is no proxy."""
        if name in self._leaders:
            return [self._leaders[name].ip]
        service = self.objects["Service"].get(name.removesuffix(f".{DOMAIN}")) if name.endswith(DOMAIN) else None
        return [pod.ip for pod in self.pods if service and selects(service["spec"]["selector"], pod.labels)]


class Pod(Host):
    def __init__(self, node, template, env):
        super().__init__(node.version)
        self.env = env
        self.node, self.spec, self.labels = node, template["spec"], template["metadata"]["labels"]
        self.role = self.labels["app.kubernetes.io/component"]
        self.folder = node.folder / f"{self.role}-{self.port}"
        self.volumes = {volume["name"]: self._volume(volume) for volume in self.spec["volumes"]}
        resolver = f"nameserver {node.dns.ip}\nsearch {DOMAIN} svc.cluster.local cluster.local\noptions ndots:5\n"
        self._write("etc", {"resolv.conf": resolver.encode(), "hosts": b"127.0.0.1 localhost\n::1 localhost\n"})
        self.sidecars = [Container(self, each) for each in self.spec.get("initContainers", ())]
        [self.main] = [Container(self, each) for each in self.spec["containers"]]
        self.containers = [*self.sidecars, self.main]
        for sidecar in self.sidecars:
            sidecar.start()

    def start_main(self):
        for sidecar in self.sidecars:
            sidecar.wait_for("startupProbe")
        self.main.start()

    def wait_stopped(self):
        """After SIGTERM to the main container. Its sidecars get theirs only when it has ended."""
        grace = self.spec["terminationGracePeriodSeconds"]
        assert self.main.popen.wait(grace) == 0, self.main.log
        for sidecar in reversed(self.sidecars):
            sidecar.terminate()
            assert sidecar.popen.wait(grace) == 0, sidecar.log

    def _volume(self, volume):
        match volume:
            case {"emptyDir": _}:
                return self._write(volume["name"], {})
            case {"configMap": {"name": name}}:
                data = self.node.objects["ConfigMap"][name]["data"]
                return self._write(volume["name"], {key: text.encode() for key, text in data.items()})
            case {"secret": {"secretName": name}}:
                return self._write(volume["name"], self.node.secrets[name])
        return self.node.claims[volume["persistentVolumeClaim"]["claimName"]]

    def _write(self, name, files):
        (folder := self.folder / name).mkdir(parents=True)
        for key, content in files.items():
            (folder / key).write_bytes(content)
        return folder


class Container:
    def __init__(self, pod, spec):
        self.name, self._pod, self._spec = spec["name"], pod, spec
        self._log_file = pod.folder / f"{self.name}.log"
        self._log_file.touch()

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def start(self):
        env = self._pod.env | {variable["name"]: self._value(variable) for variable in self._spec["env"]}
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], each) for each in self._spec["args"]]
        command = [*self._pod.enter, *self._sandbox(env), *KVBATON, *arguments]
        with self._log_file.open("ab") as log:
            popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.popen = self._pod.enter_context(popen)
        self._pod.callback(popen.kill)

    def terminate(self):
        [first] = psutil.Process(self.popen.pid).children()
        first.terminate()

    def passes(self, probe):
        assert self.popen.poll() is None, f"{self.name} ended with {self.popen.returncode}:\n{self.log}"
        check = self._spec[probe]["grpc"]
        return self._pod.node.health(self._pod.address(check["port"]), check.get("service", "")) == "SERVING"

    def wait_for(self, probe):
        wait_until(lambda: self.passes(probe), f"the {probe} of {self.name}")

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self._pod.ip
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._pod.node.secrets[name][key].decode()
        return variable["value"]

    def _sandbox(self, env):
        pod, user = self._pod, self._pod.spec["securityContext"]
        command = ["bwrap", "--die-with-parent", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
        command += ["--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--cap-drop", "ALL"]
        command += ["--hostname", pod.folder.name, "--proc", "/proc", "--dev", "/dev", "--chdir", "/", "--clearenv"]
        for name, value in env.items():
            command += ["--setenv", name, value]
        for file in (pod.folder / "etc").iterdir():
            command += ["--ro-bind", file, f"/etc/{file.name}"]
        for mount in self._spec["volumeMounts"]:
            command += ["--ro-bind" if mount.get("readOnly") else "--bind", pod.volumes[mount["name"]]]
            command += [mount["mountPath"]]
        for path in filter(None, _IMAGE):
            command += ["--ro-bind-try", path, path]
        if self._spec["securityContext"]["readOnlyRootFilesystem"]:
            command += ["--remount-ro", "/"]
        return list(map(str, command))
