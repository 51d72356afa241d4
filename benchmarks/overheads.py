"""What a cluster costs beside its kernels: start, memory, the pause at a handoff, and the Python around a step.

    python benchmarks/overheads.py [footprint|handoff|python]... [--model MODEL] [--prompt-tokens 800]

It needs Linux, and the model on disk.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from mmap import mmap
from pathlib import Path
from statistics import median
from unittest import mock

import psutil
from served import served

import kvbaton
from kvbaton.config import WorkerConfig
from kvbaton.model.hub import fetch_model
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine import _native
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.worker.core import build
from kvbaton_engine.worker.plan import plan_worker

BATCH, STEPS = 32, 96
ALWAYS_SPLIT = "--set=conditional_disagg_config.max_local_prefill_length=0"


def prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 1000), k=tokens)


def cluster() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def footprint(folder: Path) -> None:
    began = time.perf_counter()
    with served(str(folder)):
        print(f"start to first answer   {time.perf_counter() - began:6.1f} s")
        pss = sum(process.memory_full_info().pss for process in cluster())
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        print(f"PSS after it            {pss / 1e9:6.2f} GB, of which {weights / 1e9:.2f} is the weights")
        time.sleep(1)
        before = sum(sum(process.cpu_times()[:2]) for process in cluster())
        time.sleep(15)
        idle = (sum(sum(process.cpu_times()[:2]) for process in cluster()) - before) / 15
        print(f"CPU while idle          {idle:6.1%} of a core")


def pauses(client: kvbaton.Client, prompt_tokens: int) -> list[float]:
    """Seconds between the tokens of one answer."""
    stream = client.stream(tokens=prompt(prompt_tokens), max_tokens=10, temperature=0, ignore_eos=True)
    return [b - a for a, b in pairwise([time.perf_counter() for piece in stream if piece.token_ids])]


def handoff(folder: Path, prompt_tokens: int) -> None:
    for style, settings in {"the default": [], "context_first": ["--set=schedule_style=context_first"]}.items():
        with served(str(folder), ALWAYS_SPLIT, *settings) as client:
            runs = [pauses(client, prompt_tokens) for _ in range(7)]
        gaps, step = [run[0] for run in runs], median(pause for run in runs for pause in run[1:])
        print(f"{style:18}first gap {median(gaps) * 1e3:5.1f} ms (at worst {max(gaps) * 1e3:.1f}), ", end="")
        print(f"decode step {step * 1e3:5.1f} ms: {(median(gaps) - step) * 1e3:+.1f}")


def bare_step(folder: Path) -> tuple[float, float]:
    """With no server around it: seconds a step, and the CPU seconds of those that the runner spends in Python."""
    plan, backend = plan_worker(folder, WorkerConfig(max_seq_len=256)), NativeBackend()
    core = build(plan, backend, backend.kv_pool(plan.layout, mmap(-1, pool_bytes(plan.layout))), str)
    scheduler, runner, native = core.engine.scheduler, core.engine._runner, [0.0]
    for number in range(BATCH):
        sampling, stop = Sampling(top_p=1, repetition_penalty=1), StopRules(max_tokens=32)
        job = Job(id=str(number), prompt=prompt(16), sampling=sampling, stop=stop)
        scheduler.add([Answer(PreparedJob(job, core.vocabulary), Choice())])

    def timed(call):
        def wrapper(*arguments):
            native[0] -= time.thread_time()
            result = call(*arguments)
            native[0] += time.thread_time()
            return result

        return wrapper

    seconds = []
    with (
        mock.patch.object(_native.Program, "run", timed(_native.Program.run)),
        mock.patch.object(_native.Sampler, "sample", timed(_native.Sampler.sample)),
    ):
        for chunks in iter(scheduler.schedule, []):
            wall, cpu = time.perf_counter(), time.thread_time() - native[0]
            runner.run(chunks)
            seconds.append((time.perf_counter() - wall, time.thread_time() - native[0] - cpu))
            scheduler.retire(chunks)
    walls, cpus = zip(*seconds, strict=True)
    return median(walls), median(cpus)


def batch_step(client: kvbaton.Client) -> tuple[float, float]:
    """Seconds a step, and the CPU seconds of gen's event loop for each, while every stream is decoding."""
    (gen,) = (process for process in cluster() if "kvbaton_gen" in process.cmdline())

    def follow(_: int) -> list[tuple[float, float]]:
        stream = client.stream(tokens=prompt(16), max_tokens=STEPS, temperature=0, ignore_eos=True)
        spent = Path(f"/proc/{gen.pid}/schedstat")  # of its main thread, in nanoseconds
        return [(time.perf_counter(), int(spent.read_text().split()[0]) / 1e9) for piece in stream if piece.token_ids]

    with ThreadPoolExecutor(BATCH) as threads:
        marks = next(threads.map(follow, range(BATCH)))[STEPS // 3 : -2]
    wall, cpu = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return wall / (len(marks) - 1), cpu / (len(marks) - 1)


def python(folder: Path) -> None:
    bare, runner = bare_step(folder)
    print(f"a bare step of {BATCH} takes {bare * 1e3:.1f} ms, of which {runner * 1e3:.2f} is the runner's Python")
    for overlap in (True, False):
        with served(str(folder), f"--set=disable_overlap_scheduler={not overlap}") as client:
            step, loop = batch_step(client)
        print(
            f"overlap {'on ' if overlap else 'off'}  served {step * 1e3:.1f} ms; event loop {loop * 1e3:.2f} ms; ",
            end="",
        )
        print(f"all Python is {(runner + loop) / bare:.1%} of the bare step")


def main() -> None:
    parts = {
        "footprint": footprint,
        "handoff": lambda folder: handoff(folder, arguments.prompt_tokens),
        "python": python,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=800, help="of each prompt that is handed off")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](fetch_model(arguments.model))


if __name__ == "__main__":
    main()
