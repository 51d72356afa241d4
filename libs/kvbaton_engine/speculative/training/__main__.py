"""`kvbaton train-draft`."""

from pathlib import Path

from kvbaton.cli import train_draft


def start(model: str, prompts: Path, minutes: float, out: Path, device: str | None) -> None:
    from kvbaton_engine.speculative.training.run import train_draft

    train_draft(model, prompts, minutes * 60, out, device)


if __name__ == "__main__":
    train_draft.parse_and_run(start)
