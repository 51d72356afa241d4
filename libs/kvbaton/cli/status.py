"""`kvbaton status`."""

import json
import time
from typing import Any

from rich import box, filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kvbaton.net.http_client import Api
from kvbaton.setup_error import SetupError

_REFRESH_S = 1.0
_COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow", "down": "red"}
_FIGURES = ("Running\nWaiting", "Blocks\nin use", "Prompt\ntokens", "KV\npulled", "Drafts\nkept")


def status(url: str, *, watch: bool, as_json: bool) -> None:
    api = Api(url)
    info = api.get("/cluster_info")
    if as_json:
        print(json.dumps(info), flush=True)
        while watch:
            time.sleep(_REFRESH_S)
            print(json.dumps(api.get("/cluster_info")), flush=True)
    elif watch:
        _watch(api, render(info))
    else:
        _console().print(render(info))


def _console() -> Console:
    # A pipe has no width, and nothing in it should be cut short.
    return Console() if Console().is_terminal else Console(width=200)


def _watch(api: Api, view: RenderableType) -> None:
    console = _console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)
            time.sleep(_REFRESH_S)
            try:
                view = render(api.get("/cluster_info"))
            except SetupError as error:  # the router may be restarting
                view = Text(str(error), "red")


def render(info: dict[str, Any]) -> RenderableType:
    figures = (Column(title, justify="right", overflow="fold") for title in _FIGURES)
    names = (Column(title, no_wrap=True) for title in ("Worker", "State", "Address", "Via"))
    table = Table(*names, *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for worker in info["workers"]:
        proposed = worker["draft_tokens_proposed"]
        table.add_row(
            Text(worker["id"]),
            Text(worker["state"], _COLOURS.get(worker["state"], "")),
            Text(worker["address"]),
            Text(worker["transport"] or "-"),
            f"{worker['requests_running']}/{worker['requests_waiting']}",
            f"{worker['blocks_in_use']}/{worker['blocks_total']}",
            f"{worker['prompt_tokens_computed']:,}",
            filesize.decimal(worker["kv_bytes_received"]),
            f"{worker['draft_tokens_accepted'] / proposed:.0%}" if proposed else "-",
        )
    details = (Text(f"{worker['id']}: {worker['detail']}") for worker in info["workers"] if worker["detail"])
    return Group(table, *details)
