# gpt-oss-120b, with its experts in MXFP4, on eight GPUs of 80 GB: two ctx workers with two each, and a gen with four.
# It has not run on these weights: see docs/models.md.
#   kvbaton check -c examples/gpt_oss.yaml
model: openai/gpt-oss-120b

max_seq_len: 65536

context_servers:
  num_instances: 2
  tensor_parallel_size: 2
  moe_expert_parallel_size: 2
  max_num_tokens: 8192
  max_batch_size: 8

generation_servers:
  tensor_parallel_size: 4
  moe_expert_parallel_size: 4
  max_batch_size: 128
