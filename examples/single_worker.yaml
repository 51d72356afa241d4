# No ctx: one gen does both phases. Its answers are those of every other topology, bit for bit.
#   kvbaton serve -c examples/single_worker.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct

context_servers:
  num_instances: 0
