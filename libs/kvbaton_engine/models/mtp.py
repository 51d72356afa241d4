"""A checkpoint's own next-token layer (MTP): from the state at position i and token i + 1, the logits of token i + 2.

At positions that the target has computed, the state is the output of its last layer. Past those, it is this layer's
own. Both have been through a final norm. Published checkpoints have one such layer, which is run again for each further
draft.

A family's rules name its tensors `mtp.layers.0`. It is a decoder layer, with `enorm`, `hnorm` and `eh_proj` before it
and `shared_head.norm` after it. The embedding and the LM head are the target's.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvbaton.model.architecture import Architecture
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.decoder import EMBEDDING, FINAL_NORM
from kvbaton_engine.models.family import MTP_LAYER
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.models.ops import Ops, Tensor
from kvbaton_engine.models.registry import FAMILIES
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.names import Ignore, Rename

_LAYER = "model.layers.0"  # its name once it is a model of its own
_COPIES = (f"{MTP_LAYER}.embed_tokens", f"{MTP_LAYER}.shared_head.head")  # DeepSeek's copies of the target's


@dataclass(frozen=True, eq=False)
class MtpHead(HeadFiles):
    @property
    def constants(self) -> str:
        """Everything other than the weights that determines the layer's KV, for its fingerprint."""
        return f"{self.architecture.digest} {self.architecture.rope}"

    @staticmethod
    def load(folder: Path, target: Architecture) -> "MtpHead":
        if not target.mtp_layers:
            raise SetupError(f"decoding_type MTP needs a next-token layer, and {folder / 'config.json'} declares none")
        rules = [*FAMILIES[target.family].tensors(target), *map(Ignore, _COPIES)]
        whole = Checkpoint(folder, target.quantization, rules)
        if f"{MTP_LAYER}.eh_proj.weight" not in whole:
            raise SetupError(f"decoding_type MTP needs a next-token layer, and {folder} was saved without its weights")
        checkpoint = whole.subset([MTP_LAYER, EMBEDDING, FINAL_NORM, "lm_head"], [Rename(MTP_LAYER, _LAYER)])
        return MtpHead(
            checkpoint=checkpoint,
            architecture=target.mtp_architecture(),
            embedding=EMBEDDING,
            captured=(target.layers,),
            captured_width=target.hidden_size,
            token_ids=np.arange(target.vocab_size),
        )


def fuse(ops: Ops[Tensor], head: MtpHead) -> dict[str, Tensor]:
    """From the output of the target's last layer, in `hidden`, to a `state`."""
    decoder = FAMILIES[head.architecture.family].decoder(ops, head.architecture)
    return {"state": decoder.norm(ops.input("hidden", head.captured_width), FINAL_NORM)}


def next_token_layer(ops: Ops[Tensor], head: MtpHead) -> dict[str, Tensor]:
    """From each token's `state`, to `logits` and the next `state`, for the logit rows."""
    width, decoder = head.captured_width, FAMILIES[head.architecture.family].decoder(ops, head.architecture)
    embedded = decoder.norm(decoder.embed(), f"{_LAYER}.enorm")
    state = decoder.norm(ops.input("state", width), f"{_LAYER}.hnorm")
    x = ops.linear(ops.concat([embedded, state]), {f"{_LAYER}.eh_proj": width})
    attended = decoder.attention(_LAYER, 0, decoder.norm(x, f"{_LAYER}.input_layernorm"))
    x = decoder.o_proj_and_mlp(_LAYER, 0, ops.select(attended), ops.select(x))  # [logit rows, hidden]
    normed = decoder.norm(x, f"{_LAYER}.shared_head.norm")
    return {"logits": decoder.lm_head(normed), "state": normed}
