from kvbaton_engine.worker.channels import MOST_CHANNELS, ChannelCache


async def test_a_worker_keeps_channels_to_the_workers_in_use_and_to_a_bounded_number_of_others():
    """A channel connects at its first call, so none of these does."""
    cache, addresses = ChannelCache(), [f"127.0.0.1:{port}" for port in range(2, 2 + 2 * MOST_CHANNELS)]
    steady, others = cache.get("127.0.0.1:1"), {}
    for address in addresses:
        others[address] = cache.get(address)
        assert cache.get("127.0.0.1:1") is steady
    kept = [address for address in reversed(addresses) if cache.get(address) is others[address]]
    assert kept == addresses[::-1][: MOST_CHANNELS - 1]


async def test_a_channel_that_has_failed_is_not_used_again():
    cache = ChannelCache()
    failed = cache.get("127.0.0.1:1")
    cache.forget("127.0.0.1:1")
    assert cache.get("127.0.0.1:1") is not failed
