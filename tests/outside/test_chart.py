"""What the chart renders, and what a real API server makes of it. test_namespaces.py runs its pods."""

import json
from base64 import b64decode

import pytest
import yaml

from kvbaton.config import parse_config
from support.chart import CHART, EXAMPLES, ApiServer, HelmError, helm, render, selects

PATHS = {
    "ConfigMap": "/api/v1/namespaces/{}/configmaps",
    "Secret": "/api/v1/namespaces/{}/secrets",
    "Service": "/api/v1/namespaces/{}/services",
    "PersistentVolumeClaim": "/api/v1/namespaces/{}/persistentvolumeclaims",
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "HorizontalPodAutoscaler": "/apis/autoscaling/v2/namespaces/{}/horizontalpodautoscalers",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    "Ingress": "/apis/networking.k8s.io/v1/namespaces/{}/ingresses",
    "ServiceMonitor": "/apis/monitoring.coreos.com/v1/namespaces/{}/servicemonitors",
    "PrometheusRule": "/apis/monitoring.coreos.com/v1/namespaces/{}/prometheusrules",
    "LeaderWorkerSet": "/apis/leaderworkerset.x-k8s.io/v1/namespaces/{}/leaderworkersets",
}
ALWAYS = {"ConfigMap", "Service", "Deployment", "PodDisruptionBudget", "NetworkPolicy"}


def fields(**properties):
    return {"type": "object", "properties": properties}


def many(**properties):
    return {"type": "array", "items": fields(**properties)}


TEXT = {"type": "string"}
TEXTS = {"type": "object", "additionalProperties": TEXT}
COUNT = {"type": "integer"}
SHARE = {"x-kubernetes-int-or-string": True}
POD = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}  # `admit_pods` checks it
# As much of other projects' kinds as the chart uses. The server refuses any other field.
CUSTOM_KINDS = {
    "ServiceMonitor": fields(
        jobLabel=TEXT, selector=fields(matchLabels=TEXTS), endpoints=many(port=TEXT, interval=TEXT)
    ),
    "PrometheusRule": fields(
        groups=many(name=TEXT, rules=many(alert=TEXT, expr=TEXT, labels=TEXTS, annotations=TEXTS, **{"for": TEXT}))
    ),
    "LeaderWorkerSet": fields(
        replicas=COUNT,
        startupPolicy=TEXT | {"enum": ["LeaderCreated", "LeaderReady"]},
        rolloutStrategy=fields(type=TEXT, rollingUpdateConfiguration=fields(maxSurge=SHARE, maxUnavailable=SHARE)),
        leaderWorkerTemplate=fields(
            size=COUNT,
            restartPolicy=TEXT | {"enum": ["RecreateGroupOnPodRestart", "None"]},
            leaderTemplate=POD,
            workerTemplate=POD,
        ),
    ),
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("api")) as api:
        for kind, spec in CUSTOM_KINDS.items():
            plural, group = f"{kind.lower()}s", PATHS[kind].split("/")[2]
            version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": fields(spec=spec)}}
            names = {"kind": kind, "plural": plural}
            definition = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
            body = {"metadata": {"name": f"{plural}.{group}"}, "spec": definition}
            api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        yield api


def templates_of(objects):
    """Those of the pods, by the release's name and their role."""
    templates = [each["spec"]["template"] for each in objects["Deployment"].values()]
    for group in objects.get("LeaderWorkerSet", {}).values():
        templates += [group["spec"]["leaderWorkerTemplate"][key] for key in ("leaderTemplate", "workerTemplate")]
    return {f"kvbaton-{each['metadata']['labels']['app.kubernetes.io/component']}": each for each in templates}


class Release:
    def __init__(self, api, namespace, example=None, security="restricted"):
        self._api, self._namespace = api, namespace
        self._files = ["-f", EXAMPLES / f"{example}.yaml"] if example else []
        labels = {"pod-security.kubernetes.io/enforce": security}
        api.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})

    def helm(self, *arguments, values=None):
        return self._api.helm(*arguments, "--namespace", self._namespace, values=values)

    def apply(self, verb, values=None):
        return self.helm(verb, "kvbaton", CHART, *self._files, values=values)

    def objects(self, kind):
        found = self._api.get(PATHS[kind].format(self._namespace), labelSelector="app.kubernetes.io/instance=kvbaton")
        return {each["metadata"]["name"]: each for each in found["items"]}

    def kinds(self):
        return {kind for kind in PATHS if self.objects(kind)}

    def templates(self):
        return templates_of({kind: self.objects(kind) for kind in ("Deployment", "LeaderWorkerSet")})

    def admit_pods(self):
        """As their controllers would create them, so that the namespace's security standard has its say."""
        for pod in (*self.templates().values(), yaml.safe_load(self.helm("get", "hooks", "kvbaton"))):
            body = {"metadata": {"name": "pod"}, "spec": pod["spec"]}
            self._api.create(f"/api/v1/namespaces/{self._namespace}/pods", body, dryRun="All", fieldValidation="Strict")


@pytest.mark.parametrize(
    ("example", "security", "kinds"),
    [
        (None, "restricted", {*ALWAYS, "Secret"}),
        ("production", "restricted", PATHS.keys() - {"Secret", "LeaderWorkerSet"}),
        ("gpu-rdma", "privileged", {*ALWAYS, "Secret", "PersistentVolumeClaim"}),  # for IPC_LOCK
        ("two-hosts", "restricted", {*ALWAYS, "Secret", "LeaderWorkerSet", "HorizontalPodAutoscaler"}),
    ],
)
def test_install_upgrade_and_uninstall(api, example, security, kinds):
    release = Release(api, example or "plain", example, security)
    assert "port-forward service/kvbaton 8000:8000" in release.apply("install")
    assert release.kinds() == kinds
    release.admit_pods()
    before, secrets = release.templates(), release.objects("Secret")

    release.apply("upgrade", {"config": {"max_batch_size": 7}})
    assert all(template != before[name] for name, template in release.templates().items())
    assert "max_batch_size: 7" in release.objects("ConfigMap")["kvbaton"]["data"]["config.yaml"]
    assert [each["data"] for each in release.objects("Secret").values()] == [each["data"] for each in secrets.values()]

    release.helm("uninstall", "kvbaton")
    assert not release.kinds()


def test_each_release_gets_a_key_of_its_own_which_its_notes_name_but_do_not_show(api):
    def key_of(release, field="keys"):
        return b64decode(release.objects("Secret")["kvbaton-api"]["data"][field]).decode()

    release, other = Release(api, "keyed"), Release(api, "also-keyed")
    notes = release.apply("install")
    other.apply("install")
    key = key_of(release)
    assert len(key) == 48 and key != key_of(other) and key not in notes
    assert "-n keyed get secret kvbaton-api -o jsonpath='{.data.keys}' | base64 -d" in notes
    assert "{.data.my\\.keys}" in release.apply("upgrade", {"secrets": {"apiKey": {"key": "my.keys"}}})
    assert key_of(release, "my.keys") == key


def test_scaling_rolls_no_pod_and_a_rollback_brings_ctx_back(api):
    release = Release(api, "scaling")
    release.apply("install")
    before = release.templates()
    release.apply("upgrade", {"gen": {"replicas": 3}, "ctx": {"replicas": 0}})
    assert release.templates() == before
    assert [each["spec"]["replicas"] for each in release.objects("Deployment").values()] == [0, 3, 1]
    release.apply("upgrade", {"ctx": {"enabled": False}})
    assert release.templates().keys() == {"kvbaton-gen", "kvbaton-router"}
    release.helm("rollback", "kvbaton", 1)
    assert release.templates() == before


def config_of(objects):
    return parse_config(yaml.safe_load(objects["ConfigMap"]["kvbaton"]["data"]["config.yaml"]))


def pod_of(objects, role):
    return templates_of(objects)[f"kvbaton-{role}"]["spec"]


@pytest.mark.parametrize("example", [None, *(file.stem for file in sorted(EXAMPLES.glob("*.yaml")))])
def test_the_server_accepts_the_config_and_it_names_the_services(example):
    objects = render(example=example)
    for role in ("ctx", "gen"):
        assert config_of(objects).section(role).dns == f"kvbaton-{role}.default.svc.cluster.local.:8001"
        service = objects["Service"][f"kvbaton-{role}"]["spec"]
        labels = {name: each["metadata"]["labels"] for name, each in templates_of(objects).items()}
        assert [name for name in labels if selects(service["selector"], labels[name])] == [f"kvbaton-{role}"]
        assert service["clusterIP"] == "None"


def test_the_config_arrives_as_it_was_written():
    keys = {
        "chat_template": "{{ messages[0].content }}\n  é: #\n",
        "served_model_name": ["1.10", "no"],
        "drain_timeout_ms": 3_600_000,
        "speculative_config": {"decoding_type": "NGram"},
        "context_servers": {"speculative_config": {}},
    }
    objects = render({"config": keys, "ctx": {"enabled": False}})
    config = config_of(objects)
    assert (config.chat_template, config.model_names) == (keys["chat_template"], ["1.10", "no"])
    assert (config.context_servers.num_instances, config.context_servers.speculative_config) == (0, None)
    assert config.drain_timeout_ms / 1000 == 3600 < pod_of(objects, "gen")["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    ("values", "secret", "anonymous"),
    [
        ({}, "kvbaton-api", False),
        ({"secrets": {"apiKey": {"name": "mine"}}}, "mine", False),
        ({"tls": {"api": {"secretName": "tls", "mutual": True}}}, None, False),
        ({"allowAnonymous": True}, None, True),
    ],
)
def test_the_api_is_open_only_if_that_is_asked_for(values, secret, anonymous):
    objects = render(values)
    env = {variable["name"]: variable for variable in pod_of(objects, "router")["containers"][0]["env"]}
    key = env.get("KVBATON_API_KEY")
    assert (key and key["valueFrom"]["secretKeyRef"]["name"]) == secret
    assert ("kvbaton-api" in objects["Secret"]) == (secret == "kvbaton-api")
    assert ("KVBATON_ALLOW_ANONYMOUS" in env) == anonymous


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        ({}, 3605),
        ({"router": {"drainSeconds": None}}, 3605),
        ({"router": {"drainSeconds": 600, "preStopSeconds": 0}}, 600),
        ({"config": {"drain_timeout_ms": 7_200_000}}, 7215),
    ],
)
def test_a_router_has_time_to_finish_long_answers(values, seconds):
    assert pod_of(render(values), "router")["terminationGracePeriodSeconds"] == seconds


def test_a_worker_may_load_for_half_an_hour_and_has_a_native_sidecar_for_each_rank():
    objects = render({"config": {"tensor_parallel_size": 2, "generation_servers": {"pipeline_parallel_size": 2}}})
    for role, ranks in (("ctx", 2), ("gen", 4)):
        sidecars, [worker] = pod_of(objects, role)["initContainers"], pod_of(objects, role)["containers"]
        assert [sidecar["restartPolicy"] for sidecar in sidecars] == ["Always"] * ranks
        assert sidecars[0]["resources"]["limits"] == {"memory": worker["resources"]["limits"]["memory"]}
        assert worker["startupProbe"]["periodSeconds"] * worker["startupProbe"]["failureThreshold"] == 30 * 60
    assert "initContainers" not in pod_of(render(example="gpu-rdma"), "gen")


def test_a_worker_that_spans_hosts_is_a_leader_worker_set_with_its_own_policy_budget_and_autoscaler():
    disk = {"kv_cache_config": {"disk_cache_size": 10**9}}
    objects = render({"gen": {"pod": {"nodeSelector": {"a": "b"}}}, "config": disk}, "two-hosts")
    [(name, group)] = objects["LeaderWorkerSet"].items()
    assert group["spec"]["leaderWorkerTemplate"]["size"] == 2 and "replicas" not in group["spec"]
    assert name not in objects["Service"]  # its controller needs the name for one of its own
    assert objects["HorizontalPodAutoscaler"]["kvbaton-gen"]["spec"]["scaleTargetRef"]["name"] == name
    leader, other = pod_of(objects, "gen"), pod_of(objects, "gen-ranks")
    assert len(leader["initContainers"]) == len(other["initContainers"]) == 3
    assert leader["nodeSelector"] == other["nodeSelector"] == {"a": "b"}
    assert leader["volumes"] == other["volumes"] and leader["initContainers"] == other["initContainers"]
    assert objects["NetworkPolicy"].keys() == templates_of(objects).keys()
    [roles] = objects["PodDisruptionBudget"]["kvbaton-gen"]["spec"]["selector"]["matchExpressions"]
    assert roles["values"] == ["gen", "gen-ranks"]

    long = render(example="two-hosts", release="x" * 53)
    assert max(map(len, long["Service"])) <= 63 and max(map(len, long["LeaderWorkerSet"])) <= 48


def test_a_role_overrides_the_common_pod_and_leaves_the_others_alone():
    own = {
        "env": {"HF_HOME": "/mine", "KVBATON_THREADS": 4, "NODE": {"valueFrom": {"fieldRef": {"fieldPath": "x"}}}},
        "containerSecurityContext": {"readOnlyRootFilesystem": False},
    }
    objects = render({"pod": {"nodeSelector": {"a": "b"}}, "ctx": {"pod": own}})
    [ctx], [gen] = (pod_of(objects, role)["containers"] for role in ("ctx", "gen"))
    names = [variable["name"] for variable in ctx["env"]]
    assert len(names) == len(set(names))
    expected = [{"name": "HF_HOME", "value": "/mine"}, {"name": "KVBATON_THREADS", "value": "4"}]
    assert all(variable in ctx["env"] and variable not in gen["env"] for variable in expected)
    assert {"name": "NODE", **own["env"]["NODE"]} in ctx["env"]
    assert ctx["securityContext"] == gen["securityContext"] | own["containerSecurityContext"] != gen["securityContext"]
    assert pod_of(objects, "ctx")["nodeSelector"] == {"a": "b"}


def test_everything_on_shares_secrets_by_need_and_leaves_the_replicas_to_the_autoscaler():
    objects = render(example="production")
    router, gen = pod_of(objects, "router"), pod_of(objects, "gen")

    def secrets(container):
        sources = (variable.get("valueFrom", {}) for variable in container["env"])
        return {source["secretKeyRef"]["name"] for source in sources if "secretKeyRef" in source}

    assert secrets(router["containers"][0]) == {"cluster-secret", "hub", "api-keys"}
    assert secrets(gen["containers"][0]) == {"cluster-secret", "hub"}
    assert secrets(gen["initContainers"][0]) == {"cluster-secret"}
    assert gen["imagePullSecrets"] == [{"name": "registry"}]
    assert [name for name, each in objects["Deployment"].items() if "replicas" in each["spec"]] == ["kvbaton-router"]
    dashboard = objects["ConfigMap"]["kvbaton-dashboard"]["data"]["kvbaton.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_bytes())
    assert objects["PrometheusRule"]["kvbaton"]["spec"] == yaml.safe_load((CHART / "files/rules.yaml").read_bytes())


def test_numbers_may_come_as_text_and_defaults_may_be_nulled():
    nulled = {"sidecar": {"resources": None}, "pod": {"env": None}, "ingress": {"annotations": None}}
    scaled = {"gen": {"resources": None, "autoscaling": {"target": "0.5"}}}  # as `--set` gives it
    objects = render(nulled | scaled | {"image": {"tag": 20261225}}, "production")
    assert pod_of(objects, "gen")["containers"][0]["image"] == "kvbaton:20261225"
    targets = [each["spec"]["metrics"][0]["pods"]["target"] for each in objects["HorizontalPodAutoscaler"].values()]
    assert [target["averageValue"] for target in targets] == ["2048", "0.5"]


def test_the_longest_release_name_gives_names_that_fit_and_differ():
    services = render(release="x" * 53)["Service"]
    assert len(services) == 4 and max(map(len, services)) <= 63


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"gen": {"replica": 2}}, "replica"),
        ({"gen": {"autoscaling": {"target": 70}}}, "target"),
        ({"config": {"port": 80}}, "config.port is the chart's to set"),
        ({"config": {"generation_servers": {"num_instances": 2}}}, "set gen.replicas"),
        ({"config": {"num_hosts": 2}}, "num_hosts 2 should divide the 1 ranks"),
        ({"gen": {"interface": "net1"}}, "gen.interface is for a worker whose num_hosts"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"tls": {"api": {"mutual": True}}}, "secretName"),
        ({"cache": {"volume": {"emptyDir": {}}, "claim": {"create": True}}}, "only one of"),
    ],
)
def test_bad_values_are_refused_by_name(values, problem):
    with pytest.raises(HelmError, match=problem):
        render(values)


def test_helm_lint_is_content():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_a_disk_tier_gets_its_volume_where_sidecars_run():
    volume = {"persistentVolumeClaim": {"claimName": "kv"}}
    off = {"kv_cache_config": {"disk_cache_size": 0}}
    config = {"kv_cache_config": {"disk_cache_size": 200 * 10**9}, "generation_servers": off}
    objects = render({"config": config, "diskCache": {"volume": volume}})
    parsed = parse_config(yaml.safe_load(objects["ConfigMap"]["kvbaton"]["data"]["config.yaml"]))
    ctx, gen = parsed.context_servers.kv_cache_config, parsed.generation_servers.kv_cache_config
    assert (ctx.tier_sizes, ctx.disk_cache_path, gen.tier_sizes) == ({"disk": 200 * 10**9}, "/kv-cache", {})
    pods = {name: each["spec"]["template"]["spec"] for name, each in objects["Deployment"].items()}
    assert [name for name, pod in pods.items() if {"name": "kv-cache", **volume} in pod["volumes"]] == ["kvbaton-ctx"]
    assert {"name": "kv-cache", "mountPath": "/kv-cache"} in pods["kvbaton-ctx"]["initContainers"][0]["volumeMounts"]
    with pytest.raises(HelmError, match="disk_cache_size"):
        render({"diskCache": {"volume": volume}})
