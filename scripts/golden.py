#!/usr/bin/env python3
"""Makes golden.json: the logprob that transformers gives each token of a prompt, for each tiny seeded checkpoint.

For a model that pools, it has the pooled output instead.

It needs cargo, torch and transformers 5.19. The cases are those of golden.rs beside that file.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = ROOT / "crates/worker/tests/models/golden.json"
TEXT_TYPES = {
    "Gemma3": "gemma3_text",
    "Gemma4": "gemma4_text",
    "GptOss": "gpt_oss",
    "XLMRoberta": "xlm-roberta",
    "Qwen3_5": "qwen3_5_text",
    "Qwen3_5Moe": "qwen3_5_moe_text",
    "Qwen3Moe": "qwen3_moe",
    "Qwen3VL": "qwen3_vl_text",
    "Qwen3VLMoe": "qwen3_vl_moe_text",
}
PATCH, MERGE, FRAMES, POOLING = 16, 2, 2, 3
IMAGE_TOKEN, VIDEO_TOKEN = 258, 259
Image = dict[str, Any]


def load(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    (name,) = config["architectures"]
    family = name.partition("For")[0].removesuffix("Model")
    config["model_type"] = TEXT_TYPES.get(family, family.lower())
    config = {key: value for key, value in config.items() if value is not None}
    config |= {"pad_token_id": {"Gemma4": 0, "XLMRoberta": 1}.get(family), "bos_token_id": None, "eos_token_id": None}
    renamed = None
    if "vision_config" in config:
        vision = config.pop("vision_config") | {"out_hidden_size": config["hidden_size"]}
        outer = {key: value for key, value in config.items() if "_token" in key or key == "tie_word_embeddings"}
        model_type = config["model_type"].removesuffix("_text")
        config = {"model_type": model_type, "text_config": config, "vision_config": vision, **outer}
        renamed = {r"^model\.(?!visual|language_model)": "model.language_model."} if family == "Qwen3_5" else None
    if "quantization_config" in config:
        config["quantization_config"]["dequantize"] = True
    (folder / "config.json").write_text(json.dumps(config))
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", key_mapping=renamed, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.float().eval()


def frames(image: Image, token_side: int) -> Any:
    """By frame, line, pixel and channel, from 0 to 1."""
    rows, columns = image["grid"]
    return torch.tensor(image["pixels"]).reshape(-1, rows * token_side, columns * token_side, 3) / 255


def qwen_inputs(images: list[Image], tokens: Any) -> dict[str, Any]:
    def patches(image: Image) -> Any:
        rows, columns = image["grid"]
        pixels = (2 * frames(image, MERGE * PATCH) - 1).expand(FRAMES, -1, -1, -1)
        by_patch = pixels.reshape(FRAMES, rows, MERGE, PATCH, columns, MERGE, PATCH, 3).permute(1, 4, 2, 5, 7, 0, 3, 6)
        return by_patch.reshape(rows * columns * MERGE**2, -1)

    is_video = len(frames(images[0], MERGE * PATCH)) == FRAMES
    grids = torch.tensor([[1, *(MERGE * side for side in image["grid"])] for image in images])
    if is_video:
        grids = torch.tensor([[len(images), *grids[0, 1:]]])
    return {
        "pixel_values_videos" if is_video else "pixel_values": torch.cat([patches(image) for image in images]),
        "video_grid_thw" if is_video else "image_grid_thw": grids,
        "mm_token_type_ids": 2 * (tokens == VIDEO_TOKEN).int() if is_video else (tokens == IMAGE_TOKEN).int(),
    }


def gemma3_inputs(images: list[Image], tokens: Any) -> dict[str, Any]:
    pixels = torch.cat([frames(image, MERGE * PATCH) for image in images]).permute(0, 3, 1, 2)
    return {"pixel_values": 2 * pixels - 1, "token_type_ids": (tokens == IMAGE_TOKEN).int()}


def gemma4_inputs(images: list[Image], tokens: Any) -> dict[str, Any]:
    patches, positions = [], []
    for image in images:
        rows, columns = (POOLING * side for side in image["grid"])
        pixels = frames(image, POOLING * PATCH).reshape(rows, PATCH, columns, PATCH, 3)
        patches.append(pixels.transpose(1, 2).reshape(rows * columns, -1))
        positions.append(torch.tensor([[x, y] for y in range(rows) for x in range(columns)]))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "pixel_values": pad(patches, batch_first=True),
        "image_position_ids": pad(positions, batch_first=True, padding_value=-1),
        "mm_token_type_ids": (tokens == IMAGE_TOKEN).int(),
    }


def pooled(model: Any, tokens: Any, second_segment: int) -> Any:
    """A classifier's logits, or else the mean of the hidden states."""
    types = {"token_type_ids": (torch.arange(tokens.shape[1]) >= min(second_segment, 1 << 30)).long()[None]}
    output = model(input_ids=tokens, **(types if hasattr(model.config, "type_vocab_size") else {}))
    return output.logits if "logits" in output else output.last_hidden_state.mean(1)


def logprobs(folder: Path) -> list[float]:
    model, given = load(folder), json.loads((folder / "input.json").read_text())
    tokens = torch.tensor([given["tokens"]])
    if given["second_segment"] is not None:
        return [round(value, 5) for value in pooled(model, tokens, given["second_segment"]).flatten().tolist()]
    inputs = {"gemma3": gemma3_inputs, "gemma4": gemma4_inputs}.get(model.config.model_type, qwen_inputs)
    images = inputs(given["images"], tokens) if given["images"] else {}
    with torch.no_grad():
        scores = model(input_ids=tokens, **images).logits[0, :-1].log_softmax(-1)
    return [round(score, 5) for score in scores.gather(1, tokens[0, 1:, None])[:, 0].tolist()]


def write_golden(file: Path, module: str, expected: Callable[[Path], object]) -> None:
    """Has a module of the Rust tests write its cases, and saves what is `expected` of each."""
    with tempfile.TemporaryDirectory() as cases:
        command = ["cargo", "test", "--test", "models", "--", "--ignored", f"{module}::write_cases"]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"SCONCE_GOLDEN_CASES": cases}, check=True)
        lines = [f'  "{case.name}": {json.dumps(expected(case))}' for case in sorted(Path(cases).iterdir())]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_golden(GOLDEN, "golden", logprobs)
