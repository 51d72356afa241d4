# These values serve a small model on CPUs. docs/deploy.md is the guide, and helm/examples has more.

image:
  # No image is published: build one from docker/, and push it where your nodes can pull it.
  repository: kvbaton
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# The server's config file (docs/configuration.md). A change to it rolls the pods.
# The chart sets hostname, port, grpc_port, and each section's num_instances, urls and dns.
config:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # How long a stopping worker goes on with answers that cannot move to another. The pod's grace period is set from it.
  drain_timeout_ms: 120000

# Secrets that already exist in the namespace, and the key to read in each.
secrets:
  # For gated and private models.
  hubToken: {name: "", key: token}
  # API keys, separated by commas. Without a name or tls.api.mutual, the chart makes a key, and keeps it through upgrades.
  apiKey: {name: "", key: keys}
  # Authenticates the calls between pods. Without a name, the chart makes one, and keeps it through upgrades.
  cluster: {name: "", key: secret}
  # The names of Secrets for pulling the image.
  imagePull: []

# Makes no API key, so that whoever can reach the Service can use it. The router then answers only to the Service's
# names and ingress.host: add any others, such as a load balancer's address, to config.allowed_hosts.
allowAnonymous: false

# Secrets with tls.crt, tls.key and ca.crt, as cert-manager makes them.
tls:
  api:
    secretName: ""
    # If true, clients must present a certificate that ca.crt has signed.
    mutual: false
  # Mutual TLS between the pods. It does not cover NIXL: see docs/security.md.
  cluster:
    secretName: ""
    # A DNS name in the certificate.
    serverName: kvbaton

# Downloads and packed weights, at /cache. By default each pod has an emptyDir, and downloads for itself.
cache:
  # Any volume source, such as {persistentVolumeClaim: {claimName: mine}}.
  volume: {}
  # Or a claim that the chart makes, and that all the pods share.
  claim:
    create: false
    size: 20Gi
    accessModes: [ReadWriteMany]
    # Empty for the cluster's default class.
    storageClassName: ""

# The disk tier of the KV cache, at /kv-cache. Turn it on with config.kv_cache_config.disk_cache_size.
diskCache:
  # Any volume source. Pods that share one share their KV, and its size bound. By default each pod has an emptyDir.
  volume: {}

# Models that you already have, read-only at /models. Set config.model to a folder in it.
models:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models, readOnly: true}}.
  volume: {}

# How long a pod may take to download and load the model before it is restarted.
startupSeconds: 1800

# For every pod. router.pod, ctx.pod and gen.pod take the same keys: their maps are merged over these, and their lists
# replace these.
pod:
  labels: {}
  annotations: {}
  # NAME: value, or NAME: {valueFrom: ...}, in every container.
  env:
    KVBATON_LOG_FORMAT: json
  volumes: []
  volumeMounts: []
  containerSecurityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
  # The rest are fields of the pod's spec. nodeSelector, topologySpreadConstraints, priorityClassName, runtimeClassName,
  # schedulerName and serviceAccountName work too.
  tolerations: []
  affinity: {}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault

router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  # How long a stopping router goes on taking requests, while proxies learn that it is leaving.
  preStopSeconds: 5
  # How long the router may then take to finish its answers. It exits as soon as they have ended or stalled.
  drainSeconds: 3600
  minReadySeconds: 0
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  pod: {}

ctx:
  # Without ctx, gen does both phases.
  enabled: true
  replicas: 1
  # The kernels use a thread for each core of the limit. The KV pool takes half of the memory that the weights leave.
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {cpu: "2", memory: 3Gi}
  # An old pod stops only when its successor has been ready this long. Keep it at the TTL of the cluster's DNS or more.
  minReadySeconds: 30
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # Needs an adapter for the custom metrics API.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The target number of prompt tokens waiting to be prefilled, for each pod.
    target: 2048
    behavior: {}
  # With num_hosts above 1 in the config, a replica is that many pods of a LeaderWorkerSet, and `resources` are each
  # pod's. Its ranks meet on this network interface. Empty for the one with the pod's address.
  interface: ""
  pod: {}

gen:
  replicas: 1
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {cpu: "2", memory: 3Gi}
  minReadySeconds: 30
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The target share of each pod's KV pool in use.
    target: 0.7
    behavior: {}
  interface: ""
  pod: {}

sidecar:
  # The worker starts its sidecars in its own container. GPUs need this, as containers cannot share one.
  inWorker: false
  # Otherwise there is a container for each rank. Its memory limit defaults to its worker's, since a page of the pool
  # counts against whichever of the two wrote it first.
  resources:
    requests: {cpu: 100m, memory: 128Mi}

service:
  type: ClusterIP
  port: 8000
  grpcPort: 50051
  annotations: {}

# NIXL has no authentication of its own, so only this policy keeps other pods from reading the KV cache.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the API, and that may read the metrics. Empty admits everyone.
  clients: []
  scrapers: []

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Not "/", which would show /metrics to everyone.
  paths: [/v1, /tokenize, /detokenize]
  # Buffering would delay streamed tokens. Timeouts are long, as an unstreamed answer sends nothing until it ends.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    # The router has a limit of its own.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"

# `labels` are those by which your Prometheus and your Grafana select these objects.
monitoring:
  # This and `rules` need the Prometheus Operator.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  rules: {enabled: false, labels: {}}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

test:
  # The kvbaton command that `helm test` runs against the Service.
  args: [verify, --crowd=4, --max-tokens=8]

clusterDomain: cluster.local
