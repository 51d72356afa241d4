"""A `vllm serve` command line means the same to `kvbaton`."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from kvbaton.cli import app
from kvbaton.cli.options import read_config
from kvbaton.cli.vllm_flags import flags_of
from kvbaton.config import load_config
from kvbaton.errors import InvalidRequest
from kvbaton.from_vllm.advice import ADVICE
from kvbaton.from_vllm.flags import FLAGS, spelled
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.registry import load_architecture
from kvbaton_router.preflight import plan_router
from kvbaton_router.request import CompletionRequest, validate
from support.cluster import run_kvbaton

COMMANDS = typer.main.get_command(app).commands
PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()


def config_of(line, command="serve"):
    context = COMMANDS[command].make_context(command, shlex.split(line))
    file, overrides, model = (context.params[name] for name in ("file", "overrides", "model"))
    return read_config(file and Path(file), overrides, flags_of(context), model=model)


def refusal(line):
    with pytest.raises(SetupError) as error:
        config_of(line)
    return str(error.value)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--max-model-len 32k", "max_seq_len=32000"),
        ("--max_model_len=32K", "max_seq_len=32768"),
        ("--max-model-len 4.35k", "max_seq_len=4350"),
        ("--max-model-len -1 --quantization None --dtype bfloat16 --enable-auto-tool-choice", ""),
        ("--max-num-seqs 8 --max-num-batched-tokens 2K", "max_batch_size=8 max_num_tokens=2048"),
        ("-tp 2 m -pp=3 -ep", "model=m tensor_parallel_size=2 pipeline_parallel_size=3 moe_tensor_parallel_size=1"),
        ("m --served-model-name a 1.10 --revision 007", """model=m 'served_model_name=[a, "1.10"]' 'revision="007"'"""),
        ("--served-model-name=a m", "model=m served_model_name=a"),
        ("--no-enable-prefix-caching", "kv_cache_config.enable_block_reuse=false"),
        ("--block-size 16 --kv-cache-dtype fp8_e4m3", "'kv_cache_config={tokens_per_block: 16, dtype: fp8}'"),
        ("--gpu-memory-utilization .8", "kv_cache_config.gpu_memory_utilization=0.8"),
        ("-q gptq_marlin --trust-remote-code", "quantization=gptq trust_remote_code=true"),
        ("--tool-call-parser llama3_json --reasoning-parser deepseek_r1", "tool_parser=llama3 reasoning_parser=think"),
        ("--chat-template '{{ a }}=b'", """'chat_template="{{ a }}=b"'"""),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 5}'""",
            "'speculative_config={decoding_type: NGram, max_draft_len: 3, max_matching_ngram_size: 5}'",
        ),
        (
            "--speculative-config.model a/EAGLE3-b --speculative_config.num_speculative_tokens=2",
            "'speculative_config={decoding_type: Eagle3, speculative_model: a/EAGLE3-b, max_draft_len: 2}'",
        ),
        ("-sc.model small", "'speculative_config={decoding_type: DraftTarget, speculative_model: small}'"),
        (
            "-sc.method deepseek_mtp --set speculative_config.adaptive=false",
            "'speculative_config={decoding_type: MTP, adaptive: false}'",
        ),
    ],
)
def test_flags_are_other_spellings_of_keys(line, keys):
    assert config_of(line) == config_of(line, "doctor") == load_config(None, shlex.split(keys))


def test_a_flag_replaces_the_files_value_in_every_section_and_set_can_still_name_one(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text(
        "speculative_config: {decoding_type: Eagle3, speculative_model: head}\n"
        "context_servers: {max_batch_size: 1, kv_cache_config: {tokens_per_block: 8, max_tokens: 99}}\n"
        "generation_servers: {max_batch_size: 2, kv_cache_config.tokens_per_block: 8, moe_expert_parallel_size: 1}\n"
    )
    flags = "--max-num-seqs 8 --block-size 16 -ep -sc.method ngram"
    config = config_of(f"-c{file} {flags} --set generation_servers.max_batch_size=5")
    ctx, gen = config.context_servers, config.generation_servers
    assert (ctx.max_batch_size, gen.max_batch_size, ctx.kv_cache_config.max_tokens) == (8, 5, 99)
    assert ctx.kv_cache_config.tokens_per_block == gen.kv_cache_config.tokens_per_block == 16
    assert (gen.moe_expert_parallel_size, gen.speculative_config.speculative_model) == (None, None)


def test_python_values_mix_with_our_own_keys():
    config = load_config(block_size=16, kv_cache_config={"max_tokens": 64}, speculative_config={"decoding_type": "SA"})
    assert config == config_of("--block-size 16 --set kv_cache_config.max_tokens=64 -sc.method suffix")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-num-seqs 0", "--max-num-seqs sets max_batch_size: should be greater than or equal to 1"),
        ("--max-model-len 1.5K", "--max-model-len sets max_seq_len: should be a valid integer"),
        ("--max-model-len --port 1", "--max-model-len needs a value"),
        ("--dtype half", "does not support arithmetic other than bf16 (got 'half'); leave it out"),
        ("--enable-prefix-caching=false", "give --enable-prefix-caching or --no-enable-prefix-caching"),
        ("--no-enable-auto-tool-choice", "--tool-call-parser none"),
        ("-sc '{method: ngram}'", "--speculative-config should be a JSON object"),
        ("-sc.method eagle -sc.model head", "has the method 'eagle', which kvbaton does not support"),
        ("-sc.model a/EAGLE-b", "has the method 'eagle', which kvbaton does not support"),
        ("-sc.num_speculative_tokens 2", "needs a method"),
        ("-sc.model small -sc.revision v2", "speculative_config.revision: unknown key"),
        ("--served-model-name name model", "give the model before it"),
        ("--max-num-seq 1", "did you mean --max-num-seqs?"),
        ("--no-enable-chunked-prefill", "--set enable_chunked_prefill=false"),
        ("-dp 2", "generation_servers.num_instances"),
        ("-O3", "torch.compile"),
        ("-cc.mode=3", "torch.compile"),
        ("--max-lora-rank 8", "merge the adapter"),
        ("--enable-dbo", "does not take --enable-dbo: if it is one of vLLM's flags, leave it out"),
    ],
)
def test_a_refusal_says_what_to_do(line, expected):
    assert expected in refusal(line)


@pytest.mark.parametrize("line", ["--api-key hush", "--api_key=hush", "--api-key hush hush", "--set api-key=hush"])
def test_a_key_is_never_repeated(line):
    assert "KVBATON_API_KEY" in (message := refusal(line))
    assert "hush" not in message


def test_every_setting_that_the_advice_gives_is_valid():
    settings = re.findall(r"--set ('.*?'|\S+)", " ".join(ADVICE.values()))
    assert settings
    for setting in settings:
        assert config_of(f"--set {setting}").ignored_keys == ()


def test_check_prints_what_the_flags_amount_to(tiny):
    done = run_kvbaton("check", tiny, "--port=0", "--grpc-port=0", "-tp", "2", "--max-num-seqs", "8")
    assert (done.returncode, done.stderr) == (0, "")
    for section in map(yaml.safe_load(done.stdout).get, ("context_servers", "generation_servers")):
        assert (section["tensor_parallel_size"], section["max_batch_size"]) == (2, 8)


def test_naming_a_format_that_the_checkpoint_lacks_is_refused(tiny, tmp_path):
    with pytest.raises(SetupError, match=r"quantization is awq, but .* are not quantised"):
        load_architecture(tiny, "awq")
    declares = '{"quantization_config": {"quant_method": "awq"},'
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text().replace("{", declares, 1))
    assert load_architecture(tmp_path, "awq") == load_architecture(tmp_path)
    with pytest.raises(SetupError, match=r"quantization is gptq, but .* are awq"):
        load_architecture(tmp_path, "gptq")


def test_a_prompt_over_max_input_len_is_refused(tiny):
    planner = plan_router(load_config(model=str(tiny), max_input_len=3))
    assert planner.plan(validate(CompletionRequest, {"prompt": [1, 2, 3]}), 100).jobs
    with pytest.raises(InvalidRequest, match=r"has 4 tokens, and .* max_input_len is 3"):
        planner.plan(validate(CompletionRequest, {"prompt": [[1], [1, 2, 3, 4]]}), 100)


def rows(title):
    section = PAGE.split(f"### {title}\n")[1].split("\n#")[0]
    cells = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.+?)`", cell) for cell in row] for row in cells]


def test_the_manual_and_the_help_list_every_flag():
    table = [[[spelled(name), *filter(None, [f.short])], [*filter(None, [f.key])]] for name, f in FLAGS.items()]
    assert rows("Flags that work") == table
    usage = COMMANDS["serve"].make_context("serve", []).get_help()
    assert all(spelled(name) in usage for name in FLAGS)
    for flags, remedies in rows("Flags that are refused"):
        assert all(remedy in refusal(flag) for flag in flags for remedy in remedies)
