"""CUDA graphs, for passes so small that launching their kernels would take longer than running them.

A graph replays the very binaries of an eager pass, on a batch padded to its size, so it changes no bit.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvbaton.config import WorkerConfig
from kvbaton.config.schema import DEFAULT_DRAFT_LEN

Action = Callable[[], None]
Capture = Callable[[Action], Action]  # gives what repeats an action's work on the GPU


@dataclass(frozen=True)
class GraphSizes:
    rows: tuple[int, ...] = ()  # rising
    padding: bool = True  # whether a smaller pass may take a graph

    @staticmethod
    def of(config: WorkerConfig) -> "GraphSizes":
        """Two sizes for each configured batch size: one for plain decoding, and one for verifying a full proposal."""
        graphs, drafter = config.cuda_graph_config, config.speculative_config
        if not graphs.enabled:
            return GraphSizes()
        most = min(config.max_batch_size, graphs.max_batch_size or max(graphs.batch_sizes, default=128))
        sizes = {min(size, most) for size in graphs.batch_sizes or (1, 2, 4, 8, *range(16, most + 16, 16))}
        widths = (1, 1 + (drafter.max_draft_len or DEFAULT_DRAFT_LEN)) if drafter else (1,)
        rows = {min(size * width, config.max_num_tokens) for size in sizes for width in widths}
        return GraphSizes(tuple(sorted(rows)), graphs.enable_padding)

    def for_pass(self, tokens: int) -> int:
        """The size of the graph for a pass of this many tokens; 0 for none."""
        at = bisect_left(self.rows, tokens)
        fits = tokens and at < len(self.rows) and (self.padding or self.rows[at] == tokens)
        return self.rows[at] if fits else 0


def graph_capture(device: torch.device) -> Capture:
    """Returns a function that captures graphs.

    They share scratch memory, so must run one at a time and keep nothing there.

    Triton's interpreter has no graphs, and runs the action again.
    """
    if device.type != "cuda":
        return lambda action: action
    pool = torch.cuda.graph_pool_handle()

    def capture(action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            action()
        return graph.replay

    return capture
