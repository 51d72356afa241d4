"""The head in torch, in a form that learns quickly. `published` turns it into the standard one.

Its inputs are scaled to unit variance, and its state lives in the space of the target's last, so that the target's
own LM head can read it. Those fixed scales all fold into the neighbouring weights.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.decoder import EMBEDDING
from kvbaton_engine.models.registry import FAMILIES, load_architecture
from kvbaton_engine.training.batches import Batch
from kvbaton_engine.weights.registry import read_fp32

# So large that most of a key's dimensions barely turn, and can match a token however far back it is.
ROPE_THETA = 1e8


def layers_to_capture(target: Architecture) -> tuple[int, ...]:
    """An early state, which still tells its own token; a late one; and the last, which is also the teacher."""
    return tuple(sorted({min(2, target.layers // 4), (3 * target.layers + 2) // 4, target.layers}))


@dataclass(frozen=True)
class TargetWeights:
    """All that training needs of the target's weights. Its layers run only in the engine, so any family will do."""

    architecture: Architecture
    embedding: Tensor  # bf16 [token, hidden]
    lm_head: Tensor
    norm: Tensor  # fp32 [hidden]: the final norm's gain, times the factor by which the model scales its logits

    @staticmethod
    def load(folder: Path, device: torch.device) -> "TargetWeights":
        arch = load_architecture(folder)
        checkpoint = open_checkpoint(folder, arch)

        def read(name: str) -> Tensor:
            return torch.from_numpy(read_fp32(checkpoint, f"{name}.weight")).to(device, torch.bfloat16)

        embedding = read(EMBEDDING)
        lm_head = embedding if arch.tied_embeddings else read("lm_head")
        gain = FAMILIES[arch.family].decoder.norm_offset + read("model.norm").float()
        return TargetWeights(arch, embedding, lm_head, gain * arch.logits_scale)


class TorchHead(nn.Module):
    state_scales: Tensor  # [captured, hidden], the root mean square of each of the target's dimensions
    final_scales: Tensor  # [hidden], the same for its last state once that is normalised
    whitening: Tensor  # [hidden, hidden], from a normalised embedding to its principal components, largest first

    def __init__(self, target: TargetWeights) -> None:
        super().__init__()
        self.target = target
        arch = target.architecture
        hidden, captured = arch.hidden_size, len(layers_to_capture(arch))
        # Each KV head serves three query heads if it can, since `initialise` gives two of them a special role.
        self.kv_heads = max(n for n in range(1, max(1, arch.heads // 3) + 1) if arch.heads % n == 0)
        self.intermediate_size = 64 * -(-3 * hidden // 128)  # narrow, as both data and drafting time are short

        def matrix(outputs: int, inputs: int, gain: float) -> nn.Parameter:
            return nn.Parameter(torch.randn(outputs, inputs) * gain / inputs**0.5)

        self.fc = matrix(hidden, captured * hidden, 0.3)
        self.q = matrix(arch.heads * arch.head_dim, 2 * hidden, 0.3)
        self.k = matrix(self.kv_heads * arch.head_dim, 2 * hidden, 0.25)
        self.v = matrix(self.kv_heads * arch.head_dim, 2 * hidden, 0.2)
        self.o = matrix(hidden, arch.heads * arch.head_dim, 0.2)
        self.gate = matrix(self.intermediate_size, hidden, 1)
        self.up = matrix(self.intermediate_size, hidden, 1)
        self.down = matrix(hidden, self.intermediate_size, 0.2)
        self.gain = nn.Parameter(torch.ones(hidden))
        self.register_buffer("state_scales", torch.ones(captured, hidden))
        self.register_buffer("final_scales", torch.ones(hidden))
        self.register_buffer("whitening", torch.eye(hidden))
        self.to(target.embedding.device)

    def normed(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], eps=self.target.architecture.norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.normed(self.target.embedding[tokens].float()) @ self.whitening

    def fuse(self, states: Tensor) -> Tensor:
        return linear(states.flatten(1), self.fc / self.state_scales.flatten())

    def logits(self, outputs: Tensor, lm_head: Tensor) -> Tensor:
        return linear(outputs * (self.final_scales * self.target.norm), lm_head)

    def forward(self, batch: Batch, steps: int) -> list[Tensor]:
        """For each step of drafting, [row, hidden]: its guess at the target's last state, one position on.

        Step 0 reads the target's states. Each later step reads the one before, and the true token. It attends to what
        step 0 made up to its row, and to its own row's later steps, just as it will when it drafts.
        """
        size = self.target.architecture.head_dim
        x, at = self.fuse(batch.states), torch.arange(len(batch.tokens), device=batch.tokens.device)
        keys, values, outputs = [], [], []
        for step in range(steps):
            x = self.normed(x)
            embedded = self.embed(batch.tokens[at])
            inputs = torch.cat([embedded, x.to(embedded.dtype)], dim=1)  # [position or row, 2 * hidden]
            sizes = batch.row_counts if step else [*batch.lengths, len(at) - sum(batch.lengths)]
            keys.append(_rotated(linear(inputs, self.k), batch.positions[at], size).split_with_sizes(sizes))
            values.append(linear(inputs, self.v).view(len(at), -1, size).split_with_sizes(sizes))
            if step == 0:
                x, inputs, at = x.index_select(0, batch.rows), inputs.index_select(0, batch.rows), batch.rows
            queries = _rotated(linear(inputs, self.q), batch.positions[at], size).split_with_sizes(batch.row_counts)
            attended = [_attend(q, [k[i] for k in keys], [v[i] for v in values]) for i, q in enumerate(queries)]
            x = x + linear(torch.cat(attended), self.o)
            normed = self.normed(x)
            x = x + linear(silu(linear(normed, self.gate)) * linear(normed, self.up), self.down)
            outputs.append(self.normed(x.float()) * self.gain)
            at = (at + 1).clamp(max=len(batch.tokens) - 1)
        return outputs

    def published(self) -> dict[str, Tensor]:
        """The weights by their standard names, less the embedding and the LM head."""
        unwhiten = torch.block_diag(self.whitening.T, torch.eye(len(self.gain), device=self.gain.device))  # type: ignore[no-untyped-call]
        layer = {f"self_attn.{name}_proj": getattr(self, name) @ unwhiten for name in "qkv"}
        layer |= {"self_attn.o_proj": self.o} | {f"mlp.{n}_proj": getattr(self, n) for n in ("gate", "up", "down")}
        layer |= dict.fromkeys(
            ["input_layernorm", "hidden_norm", "post_attention_layernorm"], torch.ones_like(self.gain)
        )
        return {
            "fc.weight": self.fc / self.state_scales.flatten(),
            "norm.weight": self.gain * self.final_scales * self.target.norm,
        } | {f"layers.0.{name}.weight": tensor for name, tensor in layer.items()}


def _rotated(x: Tensor, positions: Tensor, head_dim: int) -> Tensor:
    """[token, heads * head_dim] to [token, heads, head_dim]."""
    frequencies = ROPE_THETA ** -(torch.arange(0, head_dim, 2, device=x.device) / head_dim)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.view(len(x), -1, head_dim).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
    """One sample's rows, with its keys and values from each step so far, all as [token, heads, head_dim]."""
    rows, length = len(queries), len(keys[0])
    earlier = queries.new_ones(rows, length, dtype=torch.bool).tril(length - 1 - rows)
    mask = torch.cat([earlier, *[torch.eye(rows, dtype=torch.bool, device=queries.device)] * (len(keys) - 1)], dim=1)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, torch.cat(keys), torch.cat(values)))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1).flatten(1)
