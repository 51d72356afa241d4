"""Which parts of a cluster the probes of `kvbaton verify` really went through.

Correct answers do not prove that, since a cluster gives the same ones without its ctx, its transfers or its drafter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvbaton.net.http_client import Api

_COUNTERS = (
    "prompt_tokens_computed",
    "tokens_generated",
    "kv_bytes_received",
    "handoff_draft_tokens",
    "draft_tokens_proposed",
)

Workers = dict[str, dict[str, Any]]  # as /cluster_info has them, by address: each router gives its own ids


class Coverage:
    def __init__(self, api: Api) -> None:
        self._api = api
        info = api.get("/cluster_info")
        self.workers = _by_address(info)
        self._roles: dict[str, dict[str, Any]] = info.get("roles", {})
        # gen itself prefills a prompt that has no more new tokens than this.
        self.local_prefill: int = info.get("max_local_prefill_length") or 0
        self.cache_was_hit = False
        self._work: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Counts the workers' work during the block. Send only probes whose answers are compared inside it."""
        before = self._read()
        yield
        for address, worker in self._read().items():
            if address in before:
                self._work[address].update({name: worker[name] - before[address][name] for name in _COUNTERS})

    def faults(self) -> list[str]:
        """Faults of the cluster since the first probe. More probes cannot make up for these."""
        found = []
        if "ctx" in self._roles and not self._of("ctx"):
            found.append("the config has ctx workers, but the router has found none")
        now = self._read()
        for address, first in self.workers.items():
            last = now.get(address, first | {"state": "gone", "detail": ""})
            if unready := next((worker for worker in (first, last) if worker["state"] != "ready"), None):
                found.append(f"{_name(first)} is {unready['state']}: {unready['detail']}".removesuffix(": "))
            elif last["pids"] != first["pids"]:
                found.append(f"{_name(first)} was restarted")
            elif failed := last["handoffs_failed"] - first["handoffs_failed"]:
                found.append(f"{failed} handoffs to {_name(first)} failed, so it redid those prefills; see its log")
        return found

    def gaps(self) -> list[str]:
        """The parts that no probe has crossed yet."""
        ctxs, gens = self._of("ctx"), self._of("gen")
        found = [f"{name} prefilled nothing" for name, work in ctxs.items() if work["prompt_tokens_computed"] <= 0]
        for name, work in gens.items():
            if work["tokens_generated"] <= 0:
                found.append(f"{name} decoded nothing")
            if ctxs and work["kv_bytes_received"] <= 0:
                found.append(f"no KV moved to {name}")
            if self._has("gen", "drafter") and work["draft_tokens_proposed"] <= 0:
                found.append(f"{name} verified no draft")
        if self._has("ctx", "drafter") and not any(work["handoff_draft_tokens"] > 0 for work in gens.values()):
            found.append("no draft came from ctx")
        if self._has("ctx" if ctxs else "gen", "block_reuse") and not self.cache_was_hit:
            found.append("no prompt that was sent again was found in a cache")
        if ctxs and self.local_prefill and found:
            found.append(f"gen prefills prompts of up to {self.local_prefill} tokens itself (max_local_prefill_length)")
        return found

    def summary(self) -> str:
        work = sum(self._work.values(), Counter())
        parts = [f"{len(self._of('ctx'))} ctx and {len(self._of('gen'))} gen"]
        if work["kv_bytes_received"]:
            parts.append(f"{work['kv_bytes_received']:,} bytes of KV moved")
        if work["draft_tokens_proposed"]:
            parts.append(f"{work['draft_tokens_proposed']:,} drafts verified")
        return ", ".join(parts)

    def _read(self) -> Workers:
        return _by_address(self._api.get("/cluster_info"))

    def _of(self, role: str) -> dict[str, Counter[str]]:
        return {_name(worker): self._work[at] for at, worker in self.workers.items() if worker["role"] == role}

    def _has(self, role: str, part: str) -> bool:
        return bool(self._roles.get(role, {}).get(part))


def _by_address(info: dict[str, Any]) -> Workers:
    return {worker["address"]: worker for worker in info["workers"]}


def _name(worker: dict[str, Any]) -> str:
    return f"{worker['id']} at {worker['address']}"
