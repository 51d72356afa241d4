# Qwen3.5-35B-A3B's text model on six GPUs of 80 GB: two for ctx and four for gen.
# It has not run on these weights: see docs/models.md.
#   kvbaton check -c examples/qwen3_5.yaml
model: Qwen/Qwen3.5-35B-A3B

max_seq_len: 65536
speculative_config:
  decoding_type: MTP
  max_draft_len: 2

context_servers:
  tensor_parallel_size: 2
  max_num_tokens: 8192
  max_batch_size: 8

# Each gen rank pulls only its own heads of a prompt's recurrent state, from the ctx rank that has them.
generation_servers:
  tensor_parallel_size: 4
  moe_expert_parallel_size: 4
  max_batch_size: 128
