# Gemma 4 31B's text model on four GPUs of 80 GB: a ctx of two stages, and a gen that is split by heads.
# It has not run on these weights: see docs/models.md.
#   kvbaton check -c examples/gemma4.yaml
model: google/gemma-4-31B-it

max_seq_len: 65536

context_servers:
  pipeline_parallel_size: 2
  max_num_tokens: 4096
  max_batch_size: 8

# Five layers in six keep a window of 1,024 tokens, so most of a sequence's KV does not grow with its length.
generation_servers:
  tensor_parallel_size: 2
  max_batch_size: 32
