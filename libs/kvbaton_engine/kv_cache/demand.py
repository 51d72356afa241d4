"""What the scheduler's limits mean for the blocks of one sequence."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    tokens_per_block: int
    rows_in_flight: int  # the most tokens of one sequence that are being computed at a time
    draft_slots: int = 0  # KV slots that a drafter may write past those tokens
    max_drafts: int = 0  # the most drafts of one sequence that a step verifies

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)
