"""Each expert's load, from workers that are split by stages and by experts."""

from collections import Counter

from support.answers import ask, assert_handed_off, ids
from support.cluster import Cluster, wait_until
from support.families import write_example
from support.telemetry import Metrics

LAYERS, EXPERTS, TOP_K = (0, 2), 6, 3  # its layer 1 is dense, and in the first of two stages with layer 0
PROMPT, OUTPUT = ids(40, "load"), 5


def load(cluster):
    """By role, and then by layer and expert."""
    found = {"ctx": Counter(), "gen": Counter()}
    for _, labels, value, *_ in (s for s in Metrics(cluster.url).samples if s.name == "kvbaton_expert_tokens_total"):
        found[labels["role"]][int(labels["layer"]), int(labels["expert"])] = value
    return found


def tokens_routed(counts):
    return [sum(counts[layer, expert] for expert in range(EXPERTS)) / TOP_K for layer in LAYERS]


def test_split_workers_count_each_routed_token_once_as_a_whole_worker_does(tmp_path):
    model = write_example(tmp_path, "qwen3_moe")
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as plain:
        reply = ask(plain, PROMPT, max_tokens=OUTPUT, ignore_eos=True)
        expected = load(plain)["gen"]
    assert expected.keys() == {(layer, expert) for layer in LAYERS for expert in range(EXPERTS)}
    # The last layer routes only the rows that give logits.
    assert tokens_routed(expected) == [len(PROMPT) + OUTPUT - 1, OUTPUT]

    config = {
        "context_servers": {"pipeline_parallel_size": 2, "max_num_tokens": 16},
        "generation_servers": {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2},
    }
    with Cluster(model, config) as cluster:
        assert ask(cluster, PROMPT, max_tokens=OUTPUT, ignore_eos=True) == reply
        assert_handed_off(cluster)
        wait_until(lambda: tokens_routed(load(cluster)["ctx"]) == [len(PROMPT), 1], "the first stage's report")
        by_role = load(cluster)
    assert by_role["ctx"] + by_role["gen"] == expected
