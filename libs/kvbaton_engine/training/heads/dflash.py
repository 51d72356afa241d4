"""A DFlash head of one layer, which drafts from its anchor row too.

The target's state reaches a block only through attention, and a short run cannot learn where to look. So most of the
attention heads are wired to one position each, and training takes that position's value without attending:

- State heads read the last position of the context.
- Own-row heads read their row's token: the anchor in row 0, and the mask in the others.
- Row-before heads read the anchor in rows 0 and 1, and the mask after them. So a row can tell which it is.

Only the copy heads learn where to attend: to earlier places that came after a token like the anchor.

Context and block share the key projection, and it has no bias. So a wired key comes from one direction of its input,
the flag, which is positive for every embedding and negative for every context vector. Qwen3's key norm reduces that to
a sign, and the rotary embedding makes the score a function of distance, with a sharp peak.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.attention import Rope, attend
from kvbaton_engine.training.heads.base import DRAFTS, Draft, TargetWeights, TorchHead, layers_to_capture, matrix

HEAD_DIM = 128  # whatever the target's: with narrower keys, a copy head often takes one token for another
MARGIN = 7.0  # the least by which a wired head's score for its position exceeds that of a neighbour
MATCH_SCORE = 20.0  # a copy head's score for a perfect match, at the start


class DFlashHead(TorchHead):
    trained_from = (0.0, 0.15, 0.55)
    draft_weight = 0.5
    rate, state_weight = 0.05, 0.6  # low, since it starts near its best and soon overfits a small corpus
    rope = Rope(HEAD_DIM, 1e16)

    flag: Tensor  # [hidden], of length 1
    readers: Tensor  # the fixed rows of `fc`, which give a token's code, the code of the one before, and about 1
    mask_token: Tensor
    residual_scale: Tensor  # the published residual stream, over the one here
    slow: Tensor  # [HEAD_DIM]: a mask of the dimensions that copy heads use

    def __init__(self, target: TargetWeights) -> None:
        super().__init__(target)
        hidden, captured = target.architecture.hidden_size, len(self.state_scales)
        # A multiple of the target's KV heads, so that every tensor-parallel size that fits the target fits the head.
        multiple = target.architecture.kv_heads
        self.heads = multiple * -(-max(5, 4 * hidden // (3 * HEAD_DIM)) // multiple)
        tenth = max(1, self.heads // 10)
        self.own_heads, self.before_heads, self.copy_heads = max(1, self.heads // 5), tenth, 2 * tenth
        self.state_heads = self.heads - self.own_heads - self.before_heads - self.copy_heads
        self.intermediate_size = 64 * -(-hidden // 64)  # narrow, as both data and drafting time are short

        self.code_width = min(HEAD_DIM, hidden // 4)

        # A context vector is a learned view of the states, then two codes, then the flag.
        self.fc = matrix(hidden - 2 * self.code_width - 1, captured * hidden, 0.1)
        self.state_o = matrix(hidden, self.state_heads * HEAD_DIM, 0.05)
        self.token_v = matrix((self.own_heads + self.before_heads) * HEAD_DIM, hidden, 0.1)
        self.token_o = matrix(hidden, len(self.token_v), 0.1)
        self.copy_q, self.copy_k, self.copy_v = (matrix(self.copy_heads * HEAD_DIM, hidden, 0.1) for _ in range(3))
        self.copy_o = matrix(hidden, len(self.copy_v), 0.02)
        self.gate = matrix(self.intermediate_size, hidden, 1)
        self.up = matrix(self.intermediate_size, hidden, 1)
        self.down = matrix(hidden, self.intermediate_size, 0.05)
        self.query_gain = nn.Parameter(torch.ones(HEAD_DIM))
        self.gain = nn.Parameter(torch.full([hidden], 0.75))
        self.register_buffer("flag", torch.zeros(hidden))
        self.register_buffer("readers", torch.zeros(hidden - len(self.fc), captured * hidden))
        self.register_buffer("mask_token", torch.tensor(0))
        self.register_buffer("residual_scale", torch.tensor(1.0))
        self.register_buffer("slow", ~self.rope.fast_dimensions(self.flag.device), persistent=False)

    def context(self, states: Tensor) -> Tensor:
        scales = self.state_scales.flatten()
        return self.normed(torch.cat([linear(states.flatten(1), w / scales) for w in (self.fc, self.readers)], dim=1))

    def as_context(self, tokens: Tensor) -> Tensor:
        """A block's rows as the key and value projections see them, in the basis of `context`."""
        return self.normed(self.target.embedding[tokens].float()) @ self._context_basis()

    def forward(self, batch: Batch, drafts: int) -> list[Draft]:
        """A row's token is the anchor, and its context ends at the row's state.

        With one layer, no row of a block depends on another's output, so the later ones can be left out.
        """
        context, anchors = self.context(batch.states), batch.tokens[batch.rows]
        tokens, of_row = torch.unique(torch.cat([anchors, self.mask_token[None]]), return_inverse=True)
        block = [of_row[:-1], *[of_row[-1:].expand(len(anchors))] * (DRAFTS - 1)]  # each row's indexes of `tokens`
        embedding, whitened = self.target.embedding[tokens].float(), self.embed(tokens)
        copied = self._copy(batch, context, self.as_context(tokens), whitened, block, drafts)

        values, own = linear(whitened, self.token_v), self.own_heads * HEAD_DIM
        from_own = linear(values[:, :own], self.token_o[:, :own]) + embedding / self.residual_scale
        from_before = linear(values[:, own:], self.token_o[:, own:]).float()
        width = min(self.state_o.shape)
        from_state = linear(context[:, :width].index_select(0, batch.rows), self.state_o[:, :width])
        outputs = []
        for row in range(drafts):
            x = from_own.index_select(0, block[row]) + from_before.index_select(0, block[max(0, row - 1)])
            x = x + from_state + linear(copied[row], self.copy_o)
            normed = self.normed(x).to(from_state.dtype)
            x = x + linear(silu(linear(normed, self.gate)) * linear(normed, self.up), self.down)
            outputs.append(Draft(self.normed(x) * self.gain))
        return outputs

    def published(self, lm_head: Tensor) -> dict[str, Tensor]:
        basis, ones = self._context_basis(), torch.ones_like(self.gain)
        slow = self.slow.repeat(self.copy_heads)[:, None]
        queries, keys, wired_gain = self._wiring()
        state_v = torch.eye(self.state_o.shape[1], len(basis), device=basis.device)
        gain = torch.where(self.slow, (MATCH_SCORE / HEAD_DIM**0.5) ** 0.5, wired_gain)
        layer = {
            "self_attn.q_proj": torch.cat([queries.outer(self.flag), slow * self.copy_q @ self.whitening.T]),
            "self_attn.k_proj": torch.cat([keys.outer(self.flag), slow * self.copy_k @ basis.T]),
            "self_attn.v_proj": torch.cat([state_v @ basis.T, self.token_v @ self.whitening.T, self.copy_v @ basis.T]),
            "self_attn.o_proj": torch.cat([self.state_o, self.token_o, self.copy_o], dim=1) * self.residual_scale,
            "self_attn.q_norm": gain * torch.where(self.slow, self.query_gain, 1),
            "self_attn.k_norm": gain,
            "mlp.gate_proj": self.gate,
            "mlp.up_proj": self.up,
            "mlp.down_proj": self.down * self.residual_scale,
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
        }
        return {
            "fc.weight": basis @ torch.cat([self.fc, self.readers]) / self.state_scales.flatten(),
            "hidden_norm.weight": ones,
            "norm.weight": self.gain * self.output_scales,
            "lm_head.weight": lm_head,
        } | {f"layers.0.{name}.weight": tensor for name, tensor in layer.items()}

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["DFlashSpeculator"],
            "aux_hidden_state_layer_ids": layers_to_capture(self.target.architecture),
            "block_size": DRAFTS,
            "sample_from_anchor": True,
            "mask_token_id": int(self.mask_token),
            "transformer_layer_config": {
                "model_type": "qwen3",
                "intermediate_size": self.intermediate_size,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.heads,
                "head_dim": HEAD_DIM,
            },
        }

    def _context_basis(self) -> Tensor:
        """The reflection from the context here to the published one, which takes its last dimension to -`flag`."""
        identity = torch.eye(len(self.flag), device=self.flag.device)
        normal = identity[-1] + self.flag
        return identity - 2 * normal.outer(normal) / normal.square().sum()

    def _copy(
        self, batch: Batch, context: Tensor, embedded: Tensor, whitened: Tensor, block: list[Tensor], drafts: int
    ) -> list[Tensor]:
        """The copy heads' output for each row of the block. They see the context, and the whole block."""

        def heads(x: Tensor, weights: Tensor) -> Tensor:
            return linear(x, weights).view(len(x), -1, HEAD_DIM)

        def by_row(x: Tensor, row: int) -> tuple[Tensor, ...]:
            positions = batch.positions[batch.rows] + 1 + row
            return self.rope.rotated(x.index_select(0, block[row]), positions).split_with_sizes(batch.row_counts)

        sizes = [*batch.lengths, len(context) - sum(batch.lengths)]
        context_keys, block_keys = (self.normed(heads(x, self.copy_k) * self.slow) for x in (context, embedded))
        context_values, block_values = (heads(x, self.copy_v) for x in (context, embedded))
        keys = [self.rope.rotated(context_keys, batch.positions).split_with_sizes(sizes)]
        keys += [by_row(block_keys, row) for row in range(len(block))]
        values = [context_values.split_with_sizes(sizes)]
        values += [block_values.index_select(0, tokens).split_with_sizes(batch.row_counts) for tokens in block]
        gain = self.query_gain * MATCH_SCORE / HEAD_DIM**0.5
        queries = (self.normed(heads(whitened, self.copy_q) * self.slow) * gain).to(block_keys.dtype)
        return [
            torch.cat(
                [attend(q, [k[i] for k in keys], [v[i] for v in values]) for i, q in enumerate(by_row(queries, r))]
            )
            for r in range(drafts)
        ]

    def _wiring(self) -> tuple[Tensor, Tensor, Tensor]:
        """The wired heads' queries and keys for a flag of 1, [heads * HEAD_DIM], and the gain of both their norms.

        A score is a sum of cosines of the distance, times the key's sign. The fastest pair is left out, as it would
        make the sum rise again within a block's length.
        """
        frequencies = self.rope.frequencies(self.flag.device)
        used = ~self.slow[: HEAD_DIM // 2] & (frequencies < 1)

        def turned(distance: int) -> Tensor:
            return torch.cat([used * (distance * frequencies).cos(), used * (distance * frequencies).sin()])

        # A state head's peak is at its own row, whose sign is wrong for it, so the nearest context position wins.
        same_row = self.state_heads + self.own_heads
        queries = torch.cat([turned(0).repeat(same_row), turned(-1).repeat(self.before_heads)])
        keys = torch.cat([-turned(0).repeat(self.state_heads), turned(0).repeat(self.own_heads + self.before_heads)])
        amplitude = MARGIN / (used * (1 - frequencies.cos())).sum()  # of each cosine
        return queries, keys, (amplitude * used.sum() / HEAD_DIM**0.5).sqrt()
