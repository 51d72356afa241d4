"""One run of `kvbaton train-draft`: collect the target's answers, train a head on them, export it and measure it."""

import fcntl
import gc
import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from kvbaton.model.hub import fetch_model
from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import Prompt, read_prompts
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.training.acceptance import measure
from kvbaton_engine.training.answering import answer_prompts
from kvbaton_engine.training.corpus import Corpus, share_answers
from kvbaton_engine.training.export import draft_vocabulary, write_head
from kvbaton_engine.training.heads.base import TargetWeights, layers_to_capture
from kvbaton_engine.training.heads.registry import HEAD_TYPES
from kvbaton_engine.training.progress import Phase, TrainingProgress
from kvbaton_engine.training.prompts import digest, hold_out
from kvbaton_engine.training.target import Chat, longest_sequence
from kvbaton_engine.training.trainer import Trainer
from kvbaton_engine.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

ANSWERING_SHARE = 0.55
MEASURING_SHARE, MOST_MEASURING_S = 0.15, 45.0
REPORT_S, SAVE_S = 10.0, 60.0
WORK_FOLDER, ANSWERS_FOLDER = "training", "answers"
PROGRESS_FILE = "ledger.json"  # as existing training folders name it


def train_draft(
    model: str,
    prompts_file: Path,
    seconds: float,
    out: Path,
    device_name: str | None,
    head_type: str = "eagle3",
    answers_from: Path | None = None,
) -> None:
    decoding_type = HEAD_TYPES[head_type].decoding_type
    prompts, held_out = hold_out(read_prompts(prompts_file))
    device = _device(device_name)
    folder = fetch_model(model)
    began = time.monotonic()
    architecture, chat = load_architecture(folder), Chat(folder)
    limit = longest_sequence(architecture) - 2
    tests = [tokens for prompt in held_out if len(tokens := chat.encode(prompt.messages)) < limit]
    if not tests or all(len(chat.encode(prompt.messages)) >= limit for prompt in prompts):
        raise SetupError(f"too few of the prompts in {prompts_file} are shorter than {limit} tokens")
    log.info("%d prompts to train on, and %d held out; training on %s", len(prompts), len(tests), device)

    measuring_s = min(MEASURING_SHARE * seconds, MOST_MEASURING_S)
    weights = Checkpoint(folder).contents(lambda _: None).digest
    source = str(answers_from.resolve()) if answers_from else None
    with _locked_work_folder(out) as work:
        progress = _begin(TrainingProgress(weights, digest([prompts, held_out]), head_type, source), work)
        corpus = Corpus(work / ANSWERS_FOLDER)
        if corpus.samples:
            log.info("resuming, with %d tokens of answers and %.0f s of training", corpus.tokens, progress.training_s)
        phase = Phase("answering", ANSWERING_SHARE * seconds, progress.answering_s + time.monotonic() - began)
        if phase.share < 1 or not corpus.samples:
            _answer(folder, chat, prompts, corpus, progress, phase, work)
            gc.collect()  # frees the engine and its KV pool before training

        phase = Phase("training", (1 - ANSWERING_SHARE) * seconds - measuring_s, progress.training_s)
        trainer = Trainer(HEAD_TYPES[head_type], TargetWeights.load(folder, device), corpus, work / "trainer.pt")
        _train(trainer, progress, phase, work)

        phase = Phase("measuring", 0.9 * measuring_s, 0)
        name = str(folder) if Path(model).expanduser().is_dir() else model
        write_head(out, head_type, trainer.head, draft_vocabulary(corpus, architecture.vocab_size), name)
        del trainer
        print(measure(folder, decoding_type, out.absolute(), tests, lambda: phase.share < 1))
    command = ["kvbaton", "serve", model, "--set", f"speculative_config.decoding_type={decoding_type}", "--set"]
    print("To serve it:", shlex.join([*command, f"speculative_config.speculative_model={out.absolute()}"]))


def _begin(wanted: TrainingProgress, work: Path) -> TrainingProgress:
    """The progress to go on from: that of an earlier attempt, of another run's answering, or none."""
    if (work / PROGRESS_FILE).is_file():
        return wanted.resume(work / PROGRESS_FILE)
    if wanted.answers_from:
        other = Path(wanted.answers_from, WORK_FOLDER)
        wanted = wanted.with_answers_of(other / PROGRESS_FILE)
        share_answers(other / ANSWERS_FOLDER, work / ANSWERS_FOLDER)
    wanted.save(work / PROGRESS_FILE)
    return wanted


def _answer(
    folder: Path,
    chat: Chat,
    prompts: Sequence[Prompt],
    corpus: Corpus,
    progress: TrainingProgress,
    phase: Phase,
    work: Path,
) -> None:
    def save() -> None:
        progress.answering_s = phase.spent
        progress.save(work / PROGRESS_FILE)
        phase.report(f"{len(corpus.samples)} answers, {corpus.tokens} tokens")

    def keep_going(begun: int) -> bool:
        progress.conversations = begun
        if phase.every(REPORT_S):
            save()
        return phase.share < 1

    try:
        captured = layers_to_capture(load_architecture(folder))
        answer_prompts(folder, chat, prompts, captured, corpus, progress.conversations, keep_going)
    finally:
        save()


def _train(trainer: Trainer, progress: TrainingProgress, phase: Phase, work: Path) -> None:
    def save() -> None:
        trainer.save()
        progress.training_s = phase.spent
        progress.save(work / PROGRESS_FILE)

    try:
        while phase.share < 1:
            trainer.step(phase.share)
            if phase.every(REPORT_S):
                phase.report(trainer.summary())
            if phase.every(SAVE_S):
                save()
    finally:
        save()
    phase.report(trainer.summary())
    if not trainer.steps:
        log.warning("no time was left to train, so the head has only its starting weights; give it more --minutes")


@contextmanager
def _locked_work_folder(out: Path) -> Iterator[Path]:
    """The folder that a run is resumed from. Refuses an `out` that holds anything but an earlier run."""
    work = out / WORK_FOLDER
    try:
        if not (work / "lock").is_file() and out.is_dir() and any(out.iterdir()):
            raise SetupError(f"{out} is not empty, and holds no run to resume; choose another --out")
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is writing to {out}") from None
            yield work
    except OSError as error:
        raise SetupError(f"cannot write to {out}: {error.strerror}") from None


def _device(name: str | None) -> torch.device:
    present = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name is not None and name not in present:
        raise SetupError(f"--device is {name}, but torch has only {', '.join(present)} here")
    return torch.device(name or ("cuda" if "cuda" in present else "cpu"))
