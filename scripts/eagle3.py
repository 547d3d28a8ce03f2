#!/usr/bin/env python3
"""Makes eagle3.json: a tiny model's greedy output, and the three drafts of an EAGLE-3 head after each of its tokens.

The head is written from the paper (Li et al., arXiv:2503.01840) in plain PyTorch, without a cache. It needs cargo,
torch and transformers 5.19. The cases are those of drafters.rs beside that file.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from golden import ROOT, write_golden
from safetensors.torch import load_file
from torch.nn import functional

GOLDEN = ROOT / "crates/worker/tests/models/eagle3.json"
DRAFTS = 3


class Head:
    def __init__(self, folder: Path, model: Any) -> None:
        outer = json.loads((folder / "config.json").read_text())
        self.config = outer.get("transformer_layer_config", outer)
        self.norm_before_residual = "speculators_model_type" in outer
        depth = model.config.num_hidden_layers
        self.tapped = outer.get("eagle_aux_hidden_state_layer_ids", [2, depth // 2, depth - 3])
        stored = load_file(folder / "model.safetensors")
        self.offsets = stored["d2t"]
        self.weights = {"embed_tokens": model.model.embed_tokens.weight}
        self.weights |= {name.split(".")[-2]: tensor.float() for name, tensor in stored.items() if "." in name}

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weights[name])

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        half = first.shape[-1]
        angles = torch.arange(x.shape[1])[:, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
        )

    def layer(self, features: torch.Tensor, next_tokens: list[int]) -> torch.Tensor:
        normed = self.norm("hidden_norm", features)
        x = torch.cat([self.norm("input_layernorm", self.weights["embed_tokens"][next_tokens]), normed], -1)
        q, k, v = (
            self.linear(f"{n}_proj", x).unflatten(-1, (-1, self.config["head_dim"])).transpose(0, 1) for n in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        residual = normed if self.norm_before_residual else features
        x = residual + self.linear("o_proj", mixed.transpose(0, 1).flatten(1))
        inner = self.norm("post_attention_layernorm", x)
        gated = functional.silu(self.linear("gate_proj", inner)) * self.linear("up_proj", inner)
        return x + self.linear("down_proj", gated)

    def drafts(self, states: list[torch.Tensor], tokens: list[int]) -> list[int]:
        """`states` are those that enter each layer, for all but the last of the `tokens`."""
        features, tokens = self.linear("fc", torch.cat([states[layer][0] for layer in self.tapped], -1)), tokens[1:]
        for _ in range(DRAFTS):
            last = self.layer(features, tokens)[-1:]
            row = int(self.linear("lm_head", self.norm("norm", last)).argmax())
            features, tokens = torch.cat([features, last]), [*tokens, row + int(self.offsets[row])]
        return tokens[-DRAFTS:]


def expected(case: Path) -> dict[str, Any]:
    config = transformers.LlamaConfig(**json.loads((case / "config.json").read_text()))
    model = transformers.LlamaForCausalLM.from_pretrained(case, config=config, dtype=torch.float32)
    head, request = Head(case / "head", model), json.loads((case / "input.json").read_text())
    tokens, drafts = list(request["tokens"]), []
    for _ in range(request["max_tokens"]):
        result = model(torch.tensor([tokens]), output_hidden_states=True)
        tokens.append(int(result.logits[0, -1].argmax()))
        drafts.append(head.drafts(result.hidden_states, tokens))
    return {"output": tokens[len(request["tokens"]) :], "drafts": drafts}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write_golden(GOLDEN, "drafters", expected)
