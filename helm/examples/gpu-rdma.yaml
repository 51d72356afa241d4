# An 8B model on GPUs, with KV over RDMA: two ctx pods of one GPU, and one gen pod of two.
# The nodes need the NVIDIA device plugin, and an RDMA device plugin whose resource stands in place of rdma/hca.
image:
  tag: 0.1.0-cuda

config:
  model: Qwen/Qwen3-8B
  max_seq_len: 16384
  kv_cache_config:
    free_gpu_memory_fraction: 0.85
  context_servers:
    max_num_tokens: 8192
  generation_servers:
    tensor_parallel_size: 2
    max_batch_size: 128

cache:
  claim: {create: true, size: 100Gi}

sidecar:
  inWorker: true

ctx:
  replicas: 2
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1, rdma/hca: 1}
  # A surge needs a spare GPU. With two pods, one serves while the other is replaced.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  pod: &gpu
    env:
      KVBATON_BACKEND: cuda  # so that a pod that sees no GPU fails, and does not serve on its CPU
      UCX_NET_DEVICES: all  # or such as mlx5_0:1,eth0; without it, NIXL uses only TCP on the pod's own interface
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    # RDMA pins memory. This counts only for root: for user 10001, lift the container runtime's memlock limit instead.
    containerSecurityContext:
      capabilities: {add: [IPC_LOCK]}
    # For NCCL, between the ranks of one worker.
    volumes:
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
    volumeMounts:
      - {name: shm, mountPath: /dev/shm}

gen:
  replicas: 1
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {cpu: "16", memory: 48Gi, nvidia.com/gpu: 2, rdma/hca: 1}
  pod: *gpu
