# Two ctx workers feed one gen, which pulls each finished chunk of a prompt while ctx computes the next.
#   kvbaton serve -c examples/basic.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
served_model_name: smol

# kvbaton sizes its steps, and chooses where to prefill, to meet these targets. The defaults follow the model's speed.
latency_targets:
  ttft_ms: 3000
  tpot_ms: 80

# Worker keys at the top level apply to both sections.
max_seq_len: 4096
kv_cache_config:
  max_tokens: 32768

context_servers:
  num_instances: 2
  max_num_tokens: 1024

generation_servers:
  num_instances: 1
  max_batch_size: 32
