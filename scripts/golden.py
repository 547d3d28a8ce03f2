#!/usr/bin/env python3
"""Makes golden.json: the logprob that transformers gives each token of a prompt, for each tiny seeded checkpoint.

It needs cargo, torch and transformers 5.19. The cases are those of golden.rs beside that file.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = ROOT / "crates/worker/tests/models/golden.json"
MODEL_TYPES = {
    "Gemma3": "gemma3_text",
    "Qwen3_5": "qwen3_5_text",
    "Qwen3_5Moe": "qwen3_5_moe_text",
    "Qwen3Moe": "qwen3_moe",
}
PATCH, MERGE, FRAMES = 16, 2, 2


def load(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    (name,) = config["architectures"]
    family = name.partition("For")[0]
    config["model_type"] = MODEL_TYPES.get(family, family.lower())
    config = {key: value for key, value in config.items() if value is not None}
    config |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    if "vision_config" in config:
        vision = config.pop("vision_config") | {"out_hidden_size": config["hidden_size"]}
        outer = {"image_token_id": config["image_token_id"], "tie_word_embeddings": config["tie_word_embeddings"]}
        config = {"model_type": "qwen3_5", "text_config": config, "vision_config": vision, **outer}
    (folder / "config.json").write_text(json.dumps(config))
    renamed = {r"^model\.(?!visual|language_model)": "model.language_model."} if "vision_config" in config else None
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", key_mapping=renamed, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def patches(image: dict[str, Any]) -> Any:
    """As Qwen's image processor lays them out."""
    rows, columns = image["grid"]
    pixels = torch.tensor(image["pixels"]).reshape(rows, MERGE, PATCH, columns, MERGE, PATCH, 3) / 127.5 - 1
    by_patch = pixels.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5).expand(-1, -1, -1, -1, -1, FRAMES, -1, -1)
    return by_patch.reshape(rows * columns * MERGE**2, -1)


def logprobs(folder: Path) -> list[float]:
    model, given = load(folder), json.loads((folder / "input.json").read_text())
    tokens, images = torch.tensor([given["tokens"]]), {}
    if given["images"]:
        images = {
            "pixel_values": torch.cat([patches(image) for image in given["images"]]),
            "image_grid_thw": torch.tensor([[1, *(MERGE * side for side in one["grid"])] for one in given["images"]]),
            "mm_token_type_ids": (tokens == model.config.image_token_id).int(),
        }
    with torch.no_grad():
        scores = model(input_ids=tokens, **images).logits[0, :-1].log_softmax(-1)
    return [round(score, 5) for score in scores.gather(1, tokens[0, 1:, None])[:, 0].tolist()]


def main() -> None:
    with tempfile.TemporaryDirectory() as cases:
        command = ["cargo", "test", "--test", "models", "--", "--ignored", "golden::write_cases"]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"SCONCE_GOLDEN_CASES": cases}, check=True)
        lines = [f'  "{case.name}": {json.dumps(logprobs(case))}' for case in sorted(Path(cases).iterdir())]
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
