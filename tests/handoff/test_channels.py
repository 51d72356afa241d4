from types import SimpleNamespace

from kvbaton_gen import decoder


def test_gen_keeps_channels_to_the_ctx_workers_in_use_and_to_a_bounded_number_of_others(monkeypatch):
    monkeypatch.setattr(decoder, "dial", lambda address: object())
    gen = SimpleNamespace(_ctx_channels={})
    steady = decoder.Decoder._channel_to(gen, "steady:1")
    for pod in range(3 * decoder.MOST_CHANNELS):
        decoder.Decoder._channel_to(gen, f"pod-{pod}:1")
        assert decoder.Decoder._channel_to(gen, "steady:1") is steady
    assert len(gen._ctx_channels) == decoder.MOST_CHANNELS
