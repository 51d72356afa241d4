# Each gen is two pods, with a pipeline stage of three ranks in each. The cluster needs the LeaderWorkerSet controller,
# and an adapter for the custom metrics API.
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  generation_servers:
    tensor_parallel_size: 3
    pipeline_parallel_size: 2
    num_hosts: 2

gen:
  # Of each pod.
  resources:
    requests: {cpu: "3", memory: 4Gi}
    limits: {cpu: "3", memory: 4Gi}
  autoscaling: {enabled: true, maxReplicas: 2}
