"""An EAGLE-3 head of one layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.attention import Rope, attend
from kvbaton_engine.training.heads.base import Draft, TargetWeights, TorchHead, layers_to_capture, matrix


class Eagle3Head(TorchHead):
    trained_from = (0.0, 0.3, 0.75)
    draft_weight = 0.7
    rate, state_weight = 0.1, 0.3

    def __init__(self, target: TargetWeights) -> None:
        super().__init__(target)
        arch = target.architecture
        hidden, captured = arch.hidden_size, len(self.state_scales)
        self.rope = Rope(arch.head_dim, 1e8)
        # Each KV head serves three query heads if it can, since `initialise` gives two of them a special role.
        self.kv_heads = max(n for n in range(1, max(1, arch.heads // 3) + 1) if arch.heads % n == 0)
        self.intermediate_size = 64 * -(-3 * hidden // 128)  # narrow, as both data and drafting time are short

        self.fc = matrix(hidden, captured * hidden, 0.3)
        self.q = matrix(arch.heads * arch.head_dim, 2 * hidden, 0.3)
        self.k = matrix(self.kv_heads * arch.head_dim, 2 * hidden, 0.25)
        self.v = matrix(self.kv_heads * arch.head_dim, 2 * hidden, 0.2)
        self.o = matrix(hidden, arch.heads * arch.head_dim, 0.2)
        self.gate = matrix(self.intermediate_size, hidden, 1)
        self.up = matrix(self.intermediate_size, hidden, 1)
        self.down = matrix(hidden, self.intermediate_size, 0.2)
        self.gain = nn.Parameter(torch.ones(hidden))

    def fuse(self, states: Tensor) -> Tensor:
        return linear(states.flatten(1), self.fc / self.state_scales.flatten())

    def forward(self, batch: Batch, drafts: int) -> list[Draft]:
        """Unrolls the head for a step for each draft.

        Step 0 reads the target's states. Each later step reads the one before, and the true token. It attends to what
        step 0 made up to its row, and to its own row's later steps, just as it will when it drafts.
        """
        size = self.target.architecture.head_dim
        x, at = self.fuse(batch.states), torch.arange(len(batch.tokens), device=batch.tokens.device)
        keys, values, outputs = [], [], []
        for step in range(drafts):
            x = self.normed(x)
            embedded = self.embed(batch.tokens[at])
            inputs = torch.cat([embedded, x.to(embedded.dtype)], dim=1)  # [position or row, 2 * hidden]
            sizes = batch.row_counts if step else [*batch.lengths, len(at) - sum(batch.lengths)]
            keys.append(self.rope.rotated(linear(inputs, self.k), batch.positions[at]).split_with_sizes(sizes))
            values.append(linear(inputs, self.v).view(len(at), -1, size).split_with_sizes(sizes))
            if step == 0:
                x, inputs, at = x.index_select(0, batch.rows), inputs.index_select(0, batch.rows), batch.rows
            queries = self.rope.rotated(linear(inputs, self.q), batch.positions[at]).split_with_sizes(batch.row_counts)
            attended = [attend(q, [k[i] for k in keys], [v[i] for v in values]) for i, q in enumerate(queries)]
            x = x + linear(torch.cat(attended), self.o)
            normed = self.normed(x)
            x = x + linear(silu(linear(normed, self.gate)) * linear(normed, self.up), self.down)
            outputs.append(Draft(self.normed(x.float()) * self.gain))
            at = (at + 1).clamp(max=len(batch.tokens) - 1)
        return outputs

    def published(self, lm_head: Tensor) -> dict[str, Tensor]:
        unwhiten = torch.block_diag(self.whitening.T, torch.eye(len(self.gain), device=self.gain.device))  # type: ignore[no-untyped-call]
        layer = {f"self_attn.{name}_proj": getattr(self, name) @ unwhiten for name in "qkv"}
        layer |= {"self_attn.o_proj": self.o} | {f"mlp.{n}_proj": getattr(self, n) for n in ("gate", "up", "down")}
        layer |= dict.fromkeys(
            ["input_layernorm", "hidden_norm", "post_attention_layernorm"], torch.ones_like(self.gain)
        )
        return {
            "fc.weight": self.fc / self.state_scales.flatten(),
            "norm.weight": self.gain * self.output_scales,
            "lm_head.weight": lm_head,
            "embed_tokens.weight": self.target.embedding,  # `speculators` does not reliably fetch the target's
        } | {f"layers.0.{name}.weight": tensor for name, tensor in layer.items()}

    def config(self) -> dict[str, Any]:
        arch = self.target.architecture
        return {
            "architectures": ["Eagle3Speculator"],
            "eagle_aux_hidden_state_layer_ids": layers_to_capture(arch),
            "norm_before_residual": True,
            "transformer_layer_config": {
                "model_type": "llama",
                "intermediate_size": self.intermediate_size,
                "num_attention_heads": arch.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": arch.head_dim,
            },
        }
