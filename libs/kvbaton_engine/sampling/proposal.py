"""A drafter's guesses at a sequence's next tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from kvbaton.v1 import handoff_pb2
from kvbaton_engine.backends.base import Distribution, Model, Pending, TokenId, at_hand


@dataclass(frozen=True, slots=True)
class Proposal:
    """The draft tokens for one sequence. It may be empty, and is never padded."""

    tokens: Sequence[TokenId] = ()
    # What each token was drawn from, by token id. If empty, each is a point mass.
    distributions: Sequence[Distribution] = ()
    # Each token's estimated chance of being accepted if all before it are, if the drafter gives one. It must not depend
    # on that token or a later one, since trimming by it would then bias rejection sampling. A handoff omits these.
    confidences: Sequence[float] = ()

    @staticmethod
    def repeating(text: Sequence[int], start: int, count: int) -> "Proposal":
        """The text from `start` on. If that reaches its end, the text is in a loop, and the drafts go round it."""
        period = len(text) - start
        return Proposal([text[start + ahead % period] for ahead in range(count)])

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def pending(self) -> bool:
        """Whether its tokens and distributions are still on the device, so that the host knows only their number."""
        return len(self.tokens) > 0 and isinstance(self.tokens[0], Pending)

    def first(self, count: int) -> "Proposal":
        if count >= len(self):
            return self
        return Proposal(self.tokens[:count], self.distributions[:count], self.confidences[:count])

    def checked(self, vocab_size: int) -> "Proposal":
        """The part that is safe to verify, even if the drafter is faulty. Pending drafts are checked on the device."""
        if self.pending:
            return self
        tokens = [int(token) for token in takewhile(lambda token: 0 <= token < vocab_size, at_hand(self.tokens))]
        # A draft model may pad its vocabulary to another size than the target does.
        distributions = [
            np.pad(q, (0, max(0, vocab_size - len(q))))[:vocab_size] for q in at_hand(self.distributions)[: len(tokens)]
        ]
        sound = len(distributions) == len(tokens) and all(
            q.ndim == 1 and q[token] > 0 and q.min() >= 0 and abs(q.sum() - 1) < 1e-3
            for token, q in zip(tokens, distributions, strict=True)
        )
        return Proposal(tokens, distributions if sound else (), self.confidences[: len(tokens)])

    def to_message(self) -> handoff_pb2.Proposal:
        assert not self.pending
        # Packed floats and bytes are the same on the wire, and this way no Python float is made for each token id.
        packed = (BytesValue(value=q.astype("<f4").tobytes()).SerializeToString() for q in at_hand(self.distributions))
        distributions = map(handoff_pb2.Proposal.Distribution.FromString, packed)
        return handoff_pb2.Proposal(tokens=at_hand(self.tokens), distributions=distributions)

    @staticmethod
    def from_message(message: handoff_pb2.Proposal) -> "Proposal":
        distributions = [np.array(q.probabilities, dtype=np.float32) for q in message.distributions]
        return Proposal(list(message.tokens), distributions)


NO_DRAFTS = Proposal()


def read_proposals(model: Model, proposals: Sequence[Proposal], vocab_size: int) -> list[Proposal]:
    """Returns the proposals with all their values on the host, using one read from the device."""
    parts = [part for each in proposals if each.pending for part in (*each.tokens, *each.distributions)]
    values = iter(model.read([part for part in parts if isinstance(part, Pending)]) if parts else ())

    def fetched(proposal: Proposal) -> Proposal:
        tokens, distributions = (list(islice(values, len(part))) for part in (proposal.tokens, proposal.distributions))
        return Proposal(tokens, distributions, proposal.confidences).checked(vocab_size)

    return [fetched(each) if each.pending else each for each in proposals]
