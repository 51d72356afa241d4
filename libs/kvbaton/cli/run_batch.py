"""The command line of `kvbaton run-batch`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from kvbaton.cli.options import ConfigFile, Model, Overrides, read_config
from kvbaton.cli.vllm_flags import flags_of
from kvbaton.runtime import process
from kvbaton.setup_error import SetupError


def run_batch(
    context: Context,
    input_file: Annotated[Path, Option("--input-file", "-i", metavar="FILE", help="The requests, one on each line.")],
    output_file: Annotated[Path, Option("--output-file", "-o", metavar="FILE", help="Where the results go.")],
    model: Model = None,
    file: ConfigFile = None,
    overrides: Overrides = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Use this running server, and start no cluster.")
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=4096, metavar="N", help="Requests in progress at once.", show_default="two full batches"),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Decides the seed of each request that has none.")] = 0,
    mix_fingerprints: Annotated[
        bool, Option("--mix-fingerprints", help="Go on even if the model or its settings have changed.")
    ] = False,
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    Starts a private cluster, unless --url names a server. A line that cannot be answered gets a row with an error.
    If the run is stopped, the same command goes on where it stopped.
    """
    from kvbaton.offline.batch.run import Batch, Remote, run_batch

    flags = flags_of(context)
    if url is not None and (file or overrides or flags):
        raise SetupError("the server at --url has its own settings; leave out either --url or the cluster's settings")
    server = read_config(file, overrides, flags, model=model) if url is None else Remote(url, model)
    process.allow_more_sockets()
    run_batch(Batch(input_file, output_file, seed, concurrency, mix_fingerprints), server)
