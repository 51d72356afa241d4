# ctx is a pipeline of four stages, and gen pulls each chunk's KV from all four while they compute the next chunks.
#   kvbaton serve -c examples/pipelined_prefill.yaml
model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
schedule_style: generation_first

context_servers:
  pipeline_parallel_size: 4
  # One prompt fills the pipeline only if it is at least four chunks long.
  max_num_tokens: 256

generation_servers:
  num_instances: 1
