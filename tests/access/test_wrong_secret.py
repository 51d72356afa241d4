from support.by_hand import ByHand


def test_a_worker_with_another_secret_is_down_and_both_sides_say_why(tiny):
    with ByHand(tiny, ctx=0) as cluster:
        cluster.start_worker("gen-0", env={"KVBATON_CLUSTER_SECRET": "another"})
        assert cluster.wait_for("gen-0", detail="KVBATON_CLUSTER_SECRET")["state"] == "down"
        for process in cluster.processes.values():
            assert process.log.count("the cluster secret is missing or wrong") == 1
