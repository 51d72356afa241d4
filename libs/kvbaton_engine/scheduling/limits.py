"""The settings that the scheduler works within."""

from dataclasses import dataclass

from kvbaton_engine.kv_cache.demand import Demand

# The most rows of one step that score prompts. Each has logits for the whole vocabulary, which can take a megabyte.
SCORED_ROWS = 512


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int  # in one step
    max_seq_len: int  # no more than the pool holds, so that the oldest answer can always finish
    chunked_prefill: bool = True  # without it, a prompt past max_num_tokens has a step to itself
    block_reuse: bool = True
    partial_reuse: bool = True
    draft_slots: int = 0  # KV slots that a drafter may write past the tokens of a step
    max_drafts: int = 0  # the most drafts that this worker proposes for one answer at a time
    stages: int = 1  # pipeline stages; each needs a step in flight to stay busy
    # A long prompt that is alone on the worker ends with a chunk of this size, so that little of its KV remains to be
    # transferred after its first token. 0 turns this off.
    last_chunk: int = 0

    @property
    def logit_rows(self) -> int:
        """The most rows of one step that want logits: each answer's token and drafts, and those that score prompts."""
        return min(self.max_num_tokens, self.max_batch_size * (1 + self.max_drafts) + SCORED_ROWS)

    def demand(self, tokens_per_block: int) -> Demand:
        """What these limits mean for one sequence's blocks. At least two steps are in flight, or one for each stage."""
        rows = self.max_num_tokens * max(2, self.stages) if self.chunked_prefill else self.max_seq_len
        return Demand(tokens_per_block, rows, self.draft_slots, self.max_drafts)
