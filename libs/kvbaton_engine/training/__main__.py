"""The process that `kvbaton train-draft` becomes. Its one argument is a JSON object of `main`'s arguments."""

import json
import logging
import signal
import sys
from pathlib import Path

from kvbaton.runtime.process import show_error
from kvbaton.setup_error import SetupError


def main(
    model: str, prompts: str, seconds: float, out: str, device: str | None, head_type: str, answers_from: str | None
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("kvbaton", "kvbaton_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        from kvbaton_engine.training.run import train_draft  # takes seconds, in which Ctrl-C may come

        train_draft(
            model, Path(prompts), seconds, Path(out), device, head_type, Path(answers_from) if answers_from else None
        )
    except KeyboardInterrupt:
        print("kvbaton: stopped; the same command resumes the run", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except SetupError as error:
        show_error(error)
        sys.exit(1)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
