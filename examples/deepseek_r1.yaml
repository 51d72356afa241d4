# DeepSeek-R1 in its published FP8, on sixteen GPUs of 141 GB: eight for ctx and eight for gen.
# It has not run on these weights: see docs/models.md. Workers on different hosts are started alone: see docs/deploy.md.
#   kvbaton check -c examples/deepseek_r1.yaml
model: deepseek-ai/DeepSeek-R1

max_seq_len: 32768
# The checkpoint's own MTP layer makes the drafts. ctx runs it too, and hands its KV for the prompt to gen.
speculative_config:
  decoding_type: MTP
  max_draft_len: 2

# Tensor parallelism copies the whole MLA cache to every rank, whereas pipeline stages divide it by layer.
context_servers:
  tensor_parallel_size: 4
  pipeline_parallel_size: 2
  moe_expert_parallel_size: 4
  max_num_tokens: 4096
  max_batch_size: 8

generation_servers:
  tensor_parallel_size: 8
  moe_expert_parallel_size: 8
  max_batch_size: 128
