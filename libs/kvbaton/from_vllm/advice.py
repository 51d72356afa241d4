"""What to do in place of each flag of `vllm serve` that we do not take."""

from fnmatch import fnmatchcase

SHORT_NAMES = {
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-r": "node_rank",
}

# For a flag that no pattern below names. vLLM has hundreds, and nearly all of the rest tune its own engine.
OTHERWISE = "if it is one of vLLM's flags, leave it out, since kvbaton has no such setting"

# Names, in which * stands for any text, and the advice for them. The first match counts.
ADVICE = {
    "api_key": "put the key in the environment variable KVBATON_API_KEY, as any user can read a command line",
    "hf_token": "put the token in the environment variable HF_TOKEN",
    "download_dir": "set the environment variable HF_HUB_CACHE",
    "ssl_certfile ssl_keyfile": "set the environment variables KVBATON_TLS_CERT and KVBATON_TLS_KEY",
    "ssl_ca_certs ssl_cert_reqs": "to require client certificates, set the environment variable KVBATON_TLS_CLIENT_CA",
    "allowed_origins allowed_methods allowed_headers allow_credentials": (
        "list the origins whose pages may call the API: --set cors_origins=https://chat.example.com"
    ),
    "uds root_path middleware *ssl* h11_*": "leave it out, or put a proxy in front of --host and --port",
    "model": "give the model as the first argument, with no flag before it",
    "tokenizer tokenizer_* skip_tokenizer_init": "the tokenizer comes from the model's folder, so put its files there",
    "hf_overrides hf_config_path rope_* disable_sliding_window": "edit config.json in a copy of the model's folder",
    "*generation_config": "give sampling parameters in each request, or edit the model's generation_config.json",
    "load_format config_format model_impl code_revision safetensors_*": (
        "leave it out: kvbaton reads config.json and safetensors files, and runs no code that comes with a model"
    ),
    "seed": "give `seed` in each request, which then gets the same answer in any batch",
    "max_logprobs": "leave it out: a request may ask for up to 20 logprobs for each token",
    "return_tokens_as_token_ids tokens_only": "give `return_token_ids` in each request",
    "enable_force_include_usage": "give `stream_options.include_usage` in each request",
    "enable_prompt_tokens_details enable_request_id_headers": "leave it out, since that is always on",
    "default_chat_template_kwargs": "use --set 'chat_template_kwargs={enable_thinking: false}', with your variables",
    "chat_template_content_format": "leave it out: a template always gets a message's content as a string",
    "*parser_plugin": "pick one of the built-in formats with --tool-call-parser or --reasoning-parser",
    "enable_reasoning reasoning_config": "use --reasoning-parser, or leave it out to have the format detected",
    "guided_decoding_* structured_outputs_config": "pick the engine with --set guided_decoding_backend=xgrammar",
    "enforce_eager": "use --set cuda_graph_config.enabled=false",
    "*cudagraph_capture* cuda_graph_sizes max_seq_len_to_capture": "use --set 'cuda_graph_config.batch_sizes=[1, 8]'",
    "compilation_config optimization_level": "leave it out, since kvbaton does not use torch.compile",
    "attention_backend attention_config": "leave it out, or set the environment variable KVBATON_ATTENTION",
    "device device_ids": "set the environment variable CUDA_VISIBLE_DEVICES, or KVBATON_BACKEND=native for the CPU",
    "enable_chunked_prefill": "leave it out: it is on unless you give --set enable_chunked_prefill=false",
    "async_scheduling": "leave it out: it is on unless you give --set disable_overlap_scheduler=true",
    "long_prefill_token_threshold max_*_partial_prefills max_num_scheduled_tokens": "use --max-num-batched-tokens",
    "scheduling_policy scheduler_*": "leave it out: requests have no priorities, and each API key gets a fair share",
    "kv_cache_memory* num_gpu_blocks_override": "size the pool in tokens: --set kv_cache_config.max_tokens=65536",
    "swap_space kv_offloading_*": "give a cache in host memory its bytes: --set kv_cache_config.host_cache_size=32e9",
    "cpu_offload_* offload_*": "weights cannot be offloaded, so shrink them with --quantization or split them with -tp",
    "kv_transfer_config kv_events_config": "leave it out: `kvbaton serve` starts both roles, and moves the KV itself",
    "spec_* speculative_* num_speculative_tokens ngram_prompt_lookup_*": "use --speculative-config",
    "data_parallel_*": "run more workers: --set generation_servers.num_instances=2",
    "api_server_count headless": "start each process yourself, with `kvbaton router`, `kvbaton ctx` and `kvbaton gen`",
    "distributed_* ray_*": "leave it out, since a worker starts its own ranks as processes",
    "nnodes node_rank master_*": "set num_hosts, and start `kvbaton gen` on each host with --host-index and --leader",
    "*context_parallel_size dcp_* cp_*": "kvbaton has no context parallelism, so use --tensor-parallel-size",
    "*eplb* *elastic_ep* expert_placement_strategy": "leave it out, since experts never move between ranks",
    "*lora*": "kvbaton has no LoRA, so merge the adapter into the model's weights",
    "mm_* *_mm_* *media* video_* language_model_only": "leave it out, since kvbaton reads only text",
    "task runner convert *pooler_config": "leave it out: kvbaton only generates text, and has no embeddings or scores",
    "enable_sleep_mode sleep_* weight_transfer_config": "to free the memory or load new weights, restart the server",
    "logits_processors": "use `logit_bias` or a grammar in each request",
    "shutdown_timeout": "use --set drain_timeout_ms=20000",
    "otlp_traces_endpoint collect_detailed_traces": "use --set otlp_config.otlp_traces_endpoint=grpc://HOST:4317",
    "log_* logging_* *_log_* *_log": "leave it out: KVBATON_LOG_LEVEL and KVBATON_LOG_FORMAT control the logs",
    "*_metrics*": "leave it out, since /metrics always has every metric",
}


def advice_for(name: str) -> str | None:
    name = name.removeprefix("no_")
    return next((text for names, text in ADVICE.items() if any(fnmatchcase(name, n) for n in names.split())), None)
