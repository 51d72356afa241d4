"""What the scheduler's limits mean for the blocks of one sequence."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    tokens_per_block: int
    rows_in_flight: int  # the most of its tokens that are being computed at a time
    draft_slots: int = 0  # that a drafter may write past those
    max_drafts: int = 0  # that this worker's drafter gives a step to verify

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)
