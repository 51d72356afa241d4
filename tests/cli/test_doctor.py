import re

import pytest

from kvbaton.config import WorkerConfig
from kvbaton_engine.backends.native.model import NativeModel
from kvbaton_engine.doctor.cpu import check_kernels
from support.cluster import run_kvbaton


def test_it_checks_the_kernels_and_reports_the_transfer_s_path_and_bandwidth(tiny):
    done = run_kvbaton("doctor", tiny, "--set=quantization=int8")
    assert (done.returncode, done.stderr) == (0, "")
    backend, transfer, *kernels = done.stdout.splitlines()
    assert re.fullmatch(r"ok +backend: \w+ kernels on \d+ threads", backend)
    assert re.fullmatch(r"ok +KV transfer: NIXL, between pools in host memory: [\d.]+ GB/s", transfer)
    assert len(kernels) == 4 and all(line.startswith("ok ") for line in kernels)


def test_a_model_that_cannot_be_served_is_refused_first(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Other"]}')
    done = run_kvbaton("doctor", tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "architecture Other is not supported" in done.stderr


@pytest.mark.parametrize(
    ("faulty", "caught"),
    [
        (lambda spans: len(spans) > 1, "alone and in a batch"),
        (lambda spans: spans[0].start == 7, "whole and in chunks of 7"),
    ],
)
async def test_a_pass_that_depends_on_its_batch_or_its_chunks_is_caught(tiny, monkeypatch, faulty, caught):
    forward = NativeModel.forward

    def misread(model, spans, *arguments, **keys):
        if faulty(spans):
            for span in spans:
                span.tokens[-1] ^= 1
        return forward(model, spans, *arguments, **keys)

    monkeypatch.setattr(NativeModel, "forward", misread)
    assert [check.name for check in await check_kernels(tiny, WorkerConfig()) if not check.passed] == [caught]
