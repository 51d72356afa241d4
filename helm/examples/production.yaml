# Everything switched on. The Secrets, the claim `models`, the node label and the namespaces are yours to make.
config:
  model: /models/SmolLM2-1.7B-Instruct
  served_model_name: smol
  latency_targets: {ttft_ms: 3000, tpot_ms: 100}
  otlp_config:
    otlp_traces_endpoint: http://collector.monitoring:4317

secrets:
  hubToken: {name: hub}
  apiKey: {name: api-keys}
  cluster: {name: cluster-secret}
  imagePull: [registry]

tls:
  api: {secretName: api-tls}
  cluster: {secretName: cluster-tls}

models:
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
cache:
  claim: {create: true}

pod:
  env:
    OTEL_TRACES_SAMPLER: parentbased_traceidratio
    OTEL_TRACES_SAMPLER_ARG: 0.1

router:
  replicas: 2
  pod:
    affinity:
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: router}

ctx:
  resources: &worker
    requests: {cpu: "8", memory: 16Gi}
    limits: {cpu: "8", memory: 16Gi}
  autoscaling: {enabled: true}
  pod: &dedicated
    nodeSelector: {pool: inference}
    tolerations:
      - {key: pool, value: inference, effect: NoSchedule}

gen:
  resources: *worker
  autoscaling:
    enabled: true
    minReplicas: 2
    behavior:
      scaleDown: {stabilizationWindowSeconds: 900}
  pod: *dedicated

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

ingress: {enabled: true, className: nginx, host: llm.example.com, tlsSecretName: llm-example-com}

monitoring:
  serviceMonitor: {enabled: true}
  rules: {enabled: true}
  dashboard: {enabled: true}
