import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.config import ClusterConfig, WorkerConfig, load_config, parse_config
from kvbaton.config.foreign import LACKING, NO_EFFECT
from kvbaton.config.resolve import ALIASES, SECTIONS, schema_keys
from kvbaton.config.source import as_overrides
from kvbaton.setup_error import SetupError


def config_of(*overrides):
    return load_config(None, overrides)


def refusal(*overrides):
    with pytest.raises(SetupError) as error:
        config_of(*overrides)
    return str(error.value)


def test_no_keys_give_one_ctx_and_one_gen_on_loopback():
    config = parse_config({})
    assert (config.context_servers.num_instances, config.generation_servers.num_instances) == (1, 1)
    assert (config.hostname, config.model_names) == ("127.0.0.1", ["HuggingFaceTB/SmolLM2-360M-Instruct"])


def test_top_level_worker_keys_are_merged_deeply_and_the_section_wins():
    config = config_of(
        "kv_cache_config={tokens_per_block: 16, max_tokens: 4096}",
        "free_gpu_memory_fraction=0.25",
        "context_servers.kv_cache_config={tokens_per_block: 64, free_gpu_memory_fraction: 0.5}",
        "generation_servers.kv_cache_config=",
    )
    pools = [config.section(role).kv_cache_config for role in ("ctx", "gen")]
    sizes = [(pool.tokens_per_block, pool.max_tokens, pool.free_gpu_memory_fraction) for pool in pools]
    assert sizes == [(64, 4096, 0.5), (16, 4096, 0.25)]


def test_a_section_can_turn_off_or_adjust_the_shared_drafter():
    config = config_of(
        "speculative_config={decoding_type: NGram, max_draft_len: 3}",
        "context_servers.speculative_config=null",
        "generation_servers.speculative_config.adaptive=false",
    )
    assert config.context_servers.speculative_config is None
    drafter = config.generation_servers.speculative_config
    assert (drafter.decoding_type, drafter.max_draft_len, drafter.adaptive) == ("NGram", 3, False)


@pytest.mark.parametrize(
    ("foreign", "ours"),
    [
        (
            "speculative_config={decoding_type: Draft_Target, speculative_model_dir: m}",
            "speculative_config={decoding_type: DraftTarget, speculative_model: m}",
        ),
        (
            "speculative_config={decoding_type: Eagle, speculative_model: m}",
            "speculative_config={decoding_type: Eagle3, speculative_model: m}",
        ),
        ("tool_parser=qwen3", "tool_parser=hermes"),
        ("tool_parser=llama3_json", "tool_parser=llama3"),
        ("reasoning_parser=deepseek-r1", "reasoning_parser=think"),
        ("cache_transceiver_config.backend=nixl", "cache_transceiver_config.backend=NIXL"),
        ("served_model_name=a", "served_model_name=[a]"),
        ("context_servers.urls=['http://h:1/', 'h:2']", "context_servers={num_instances: 2, urls: ['h:1', 'h:2']}"),
        ("context_servers={tensor_parallel_size: 1, context_parallel_size: 1}", "context_servers="),
        ("kv_cache_config.mamba_ssm_cache_dtype=float32", "kv_cache_config="),
        ("context_servers={moe_expert_parallel_size: -1, moe_cluster_parallel_size: -1}", "context_servers="),
        ("generation_servers.guided_decoding_backend=xgrammar", "guided_decoding_backend=xgrammar"),
        ("context_servers.guided_decoding_backend=xgrammar", "guided_decoding_backend=xgrammar"),
        ("kv_cache_config.dtype=fp8_e4m3", "kv_cache_config.dtype=fp8"),
        ("router.type=conversation", "router.type=kv_cache_aware"),
        ("cuda_graph_config=None", "cuda_graph_config=null"),
        ("quantization=FP8", "quantization=fp8"),
        ("quantization=false", "quantization=null"),
    ],
)
def test_other_spellings_mean_the_same(foreign, ours):
    assert config_of(foreign) == config_of(ours)


def test_tensorrt_llms_own_ways_to_tune_drafting_are_accepted_and_listed():
    keys = "max_concurrency: 8, draft_len_schedule: {4: 3}, max_total_draft_tokens: 4, allow_advanced_sampling: true"
    assert len(config_of(f"speculative_config={{decoding_type: SA, {keys}}}").ignored_keys) == 4


def test_keys_with_no_effect_are_listed_once():
    config = config_of("backend=pytorch", "context_servers.backend=trt", "build_config={max_beam_width: 1}")
    assert config.ignored_keys == ("backend", "build_config")


def test_a_transport_that_we_lack_and_tensorrt_llms_own_variables_are_listed_as_having_no_effect():
    config = config_of("cache_transceiver_config.backend=MPI", "generation_servers.env_overrides={TLLM_LOG_LEVEL: x}")
    assert config.ignored_keys == ("cache_transceiver_config.backend", "env_overrides")
    assert config.generation_servers == WorkerConfig()


def test_one_worker_in_both_roles_is_refused_by_that_name():
    assert "one worker in both roles (h:1 " in refusal("context_servers.urls=h:1", "generation_servers.urls=[h:2, h:1]")


def test_the_lower_limit_on_prompts_holds_unless_its_section_has_no_workers():
    limits = ["max_input_len=90", "context_servers.max_input_len=50"]
    assert config_of(*limits).max_input_len == 50
    assert config_of(*limits, "context_servers.num_instances=0").max_input_len == 90


def test_a_null_cuda_graph_config_turns_graphs_off_where_a_section_does_not_ask_for_them():
    config = config_of("cuda_graph_config=null", "generation_servers.cuda_graph_config.batch_sizes=[2]")
    assert [config.section(role).cuda_graph_config.enabled for role in ("ctx", "gen")] == [False, True]
    assert config_of(*as_overrides(config)) == config
    assert config_of("use_cuda_graph=false") == config_of("cuda_graph_config=null") != config_of("cuda_graph_config={}")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("context_parallel_size=2", "context_parallel_size: kvbaton does not support context parallelism"),
        ("context_servers.tensor_parallel_size=0", "tensor_parallel_size: should be greater than or equal to 1"),
        ("moe_cluster_parallel_size=2", "moe_cluster_parallel_size: kvbaton does not support cluster parallelism"),
        ("moe_expert_parallel_size=0", "moe_expert_parallel_size: should be greater than or equal to 1 (got 0)"),
        ("moe_tensor_parallel_size=yes", "moe_tensor_parallel_size: should be a number"),
        ("kv_cache_config.dtype=nvfp4", "kv_cache_config.dtype: kvbaton does not support a 4-bit KV cache"),
        ("kv_cache_config.mamba_ssm_cache_dtype=float16", "kvbaton does not support a recurrent state in 16 bits"),
        ("kv_cache_config.max_attention_window=[128, 4096]", "max_attention_window: kvbaton does not support windows"),
        ("kv_cache_config.dtype=fp8_e5m2", "kv_cache_config.dtype: should be 'auto' or 'fp8'"),
        ("quantization=gguf", "quantization: should be 'fp8', 'int8', 'int4', 'awq'"),
        ("context_servers.quantization=fp8", "generation_servers.quantization: is unset, but fp8 in context_servers"),
        ("generation_servers.kv_cache_config.dtype=fp8", "kv_cache_config.dtype: is fp8, but auto in context_servers"),
        ("env_overrides={TLLM_LOG_LEVEL: info, NCCL_DEBUG: INFO}", "does not support environment variables"),
        ("max-model-len=8", "is vLLM's name; give the flag --max-model-len, or write the key max_seq_len"),
        ("enforce_eager=true", "In place of vLLM's --enforce-eager: use --set cuda_graph_config.enabled=false"),
        (
            "speculative_config={decoding_type: MTP, use_relaxed_acceptance_for_thinking: true}",
            "use_relaxed_acceptance_for_thinking: kvbaton does not support relaxed acceptance, which changes answers",
        ),
        ("speculative_config={decoding_type: MTP, relaxed_topk: 10}", "relaxed_topk: kvbaton does not support relaxed"),
        ("speculative_config={decoding_type: MTP, relaxed_delta: 0.6}", "relaxed_delta: kvbaton does not support"),
        (
            "speculative_config={decoding_type: MTP, max_draft_len: 1, num_nextn_predict_layers: 2}",
            "num_nextn_predict_layers: contradicts speculative_config.max_draft_len",
        ),
        ("max_bach_size=1", "max_bach_size: unknown key; the nearest known one is max_batch_size"),
        ("tokens_per_block=16", "the nearest known one is kv_cache_config.tokens_per_block"),
        ("generation_server={}", "the nearest known one is generation_servers"),
        ("context_servers.port=1", "context_servers.port: belongs at the top level"),
        ("num_instances=2", "num_instances: belongs under context_servers or generation_servers"),
        ("kv_cache_config=3", "kv_cache_config: should hold keys, not 3"),
        ("port=70000", "port: should be less than or equal to 65535 (got 70000)"),
        ("max_batch_size=yes", "max_batch_size: should be a number (got True)"),
        ("revision=1.10", "put it in quotes"),
        ("latency_targets.tpot_ms=0", "latency_targets.tpot_ms: should be greater than or equal to 1"),
        ("latency_targets.ttft_ms=.nan", "should be greater than or equal to 1 (got nan)"),
        ("latency_targets.max_pause_ms=true", "should be a number"),
        ("latency_targets.tpot=50", "the nearest known one is latency_targets.tpot_ms"),
        ("speculative_config.disable_by_batch_size=2", "the nearest known one is speculative_config."),
        ("kv_cache_config.max_num_tokens=2", "the nearest known one is max_num_tokens"),
        ("tpot_ms=50", "the nearest known one is latency_targets.tpot_ms"),
        ("generation_servers.latency_targets.tpot_ms=50", "belongs at the top level"),
        ("schedule_style=fast", "should be 'context_first' or 'generation_first'"),
        ("generation_servers.num_instances=0", "generation_servers.num_instances: should be at least 1"),
        ("context_servers={num_instances: 2, urls: ['h:1']}", "num_instances is 2, but urls lists 1"),
        ("context_servers.urls=[localhost]", "context_servers.urls: should be host:port"),
        ("context_servers.urls=['h:1', 'h:1']", "h:1 is listed twice"),
        ("speculative_config.max_draft_len=2", "speculative_config.decoding_type: is required"),
        ("speculative_config.decoding_type=Eagle3", "Eagle3 needs speculative_model"),
        ("speculative_config.decoding_type=DSpark", "DSpark needs speculative_model"),
        ("speculative_config={decoding_type: SA, block_size: 4}", "block_size is for DFlash and DSpark, not SA"),
        (
            "speculative_config={decoding_type: DFlash, speculative_model: m, markov_rank: 8}",
            "markov_rank is for DSpark, not DFlash",
        ),
        ("speculative_config.markov_head_type=rnn", "markov_head_type: kvbaton does not support this kind of Markov"),
        ("speculative_config={decoding_type: SA, max_matching_ngram_size: 0}", "at least 1, or -1 with SA"),
        ("speculative_config={decoding_type: NGram, max_matching_ngram_size: -1}", "at least 1, or -1 with SA"),
        ("context_servers.model=other", "context_servers.model: 'other' is not the cluster's model"),
        ("max_batch_size", "--set takes KEY=VALUE"),
        ("served_model_name=[a", "--set served_model_name: the value is not YAML"),
    ],
)
def test_a_bad_key_is_refused_by_name(override, expected):
    assert expected in refusal(override)


def test_a_bad_shared_value_is_named_where_it_was_written():
    assert refusal("free_gpu_memory_fraction=2").startswith("free_gpu_memory_fraction: ")


def test_sections_that_would_give_different_answers_are_refused():
    message = refusal("guided_decoding_backend=llguidance", "context_servers.guided_decoding_backend=xgrammar")
    assert message.startswith("generation_servers.guided_decoding_backend: is llguidance, but xgrammar")


def test_a_section_with_no_workers_need_not_agree():
    assert (
        config_of("context_servers.num_instances=0", "generation_servers.quantization=fp8").section("gen").quantization
    )


@given(st.text(min_size=1), st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False) | st.booleans()))
def test_a_child_process_rebuilds_the_same_config_from_its_arguments(template, arguments):
    config = parse_config(
        {
            "chat_template": template,
            "chat_template_kwargs": arguments,
            "served_model_name": ["1.10", "null"],
            "hostname": "::1",
            "conditional_disagg_config": {"max_local_prefill_length": 0},
            "generation_servers": {"urls": ["[::1]:80"], "speculative_config": {"decoding_type": "NGram"}},
        }
    )
    overrides = as_overrides(config)
    assert config_of(*overrides) == config
    assert not any("\0" in override for override in overrides)


_KNOWN = [*schema_keys(ClusterConfig), *schema_keys(WorkerConfig), *NO_EFFECT, *ALIASES, *(row.key for row in LACKING)]
_NAMES = st.sampled_from(sorted({part for key in _KNOWN for part in (key, *key.split("."))}))
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(_NAMES | st.integers(), values, max_size=2),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(_NAMES | st.sampled_from(SECTIONS), _VALUES, max_size=2), min_size=10, max_size=10))
def test_any_keys_give_a_config_or_one_line(files):
    for keys in files:
        try:
            config = parse_config(keys)
        except SetupError as error:
            assert len(str(error).splitlines()) == 1
        else:
            assert config.generation_servers.num_instances >= 1


def test_tiers_are_off_unless_set_and_a_disk_needs_both_of_its_keys():
    def sizes(keys):
        return config_of(f"kv_cache_config={{{keys}}}").generation_servers.kv_cache_config.tier_sizes

    assert sizes("") == sizes("host_cache_size: 0, disk_cache_size: 0, disk_cache_path: kv") == {}
    assert sizes("host_cache_size: 1e9, enable_block_reuse: false") == {}
    both = sizes("disk_cache_size: 50e9, disk_cache_path: kv, host_cache_size: 8589934592")
    assert list(both.items()) == [("host", 2**33), ("disk", 50 * 10**9)]
    assert "needs disk_cache_path" in refusal("kv_cache_config.disk_cache_size=1e9")
    assert "needs disk_cache_size" in refusal("kv_cache_config.disk_cache_path=kv")
    for bad in ("10GB", "true", "-1", "inf", "0.5"):
        assert "kv_cache_config.host_cache_size: should" in refusal(f"kv_cache_config.host_cache_size={bad}")
