# Qwen3-32B in FP8 on eight GPUs: four ctx workers with one each, and one gen that is split over the other four.
# It has run only on a CPU, with a tiny model in its place: see docs/tuning.md.
#   kvbaton serve -c examples/prefill_fleet_tp_decode.yaml
model: Qwen/Qwen3-32B-FP8

max_seq_len: 16384
guided_decoding_backend: xgrammar
kv_cache_config:
  dtype: fp8
  free_gpu_memory_fraction: 0.8
# ctx runs the draft head too, and hands gen the head's KV for the prompt and the first drafts.
speculative_config:
  decoding_type: Eagle3
  speculative_model: RedHatAI/Qwen3-32B-speculator.eagle3
  max_draft_len: 3

context_servers:
  num_instances: 4
  max_num_tokens: 8192
  max_batch_size: 8
  router:
    type: kv_cache_aware

generation_servers:
  num_instances: 1
  tensor_parallel_size: 4
  max_batch_size: 128
