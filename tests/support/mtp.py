"""The MTP layer written out on transformers' layers, a sequence at a time. It shares no code with the trainer."""

import copy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

LAYERS = {
    "qwen3_5_text": dense.Qwen3_5DecoderLayer,
    "qwen3_5_moe_text": moe.Qwen3_5MoeDecoderLayer,
    "qwen3_next": qwen3_next.Qwen3NextDecoderLayer,
}


class MTP(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        config, size = copy.deepcopy(config), config.hidden_size
        config.layer_types, config._attn_implementation = ["full_attention"], "eager"
        config._experts_implementation = "eager"
        layer = LAYERS[config.model_type]
        self.layers, self.fc = torch.nn.ModuleList([layer(config, 0)]), torch.nn.Linear(2 * size, size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, dense.Qwen3_5RMSNorm(size, config.rms_norm_eps))

    @classmethod
    def load(cls, folder, config):
        stored = {k[4:]: x for k, x in load_file(folder / "model.safetensors").items() if k.startswith("mtp.")}
        if count := getattr(config, "num_experts", 0):
            stem = "layers.0.mlp.experts"
            gate, up, down = (
                torch.stack([stored.pop(f"{stem}.{expert}.{part}_proj.weight") for expert in range(count)])
                for part in ("gate", "up", "down")
            )
            stored |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
        (layer := cls(config)).load_state_dict(stored)
        return layer

    def cross_entropies(self, model, ids, mask, **images):
        """Position t has the trunk's state and position of t and the embedding of t + 1, and predicts t + 2."""
        text, angles = model.get_decoder(), []
        with torch.no_grad(), text.rotary_emb.register_forward_hook(lambda _, __, output: angles.extend(output)):
            hidden = model.model(ids[None], use_cache=False, **images).last_hidden_state[:, :-1]
            embedded = text.embed_tokens(ids[None, 1:])
        z = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        causal = torch.full([len(ids) - 1] * 2, -torch.inf).triu(1)[None, None]
        z = self.layers[0](z, position_embeddings=[x[:, :-1] for x in angles], attention_mask=causal)
        logits = F.linear(self.norm(z), model.lm_head.weight.detach())[0, :-1]
        return F.cross_entropy(logits, ids[2:], reduction="none")[mask[2:]]
