"""Holds sconce to transformers in float32, on a random model with a release's widths and a few of its layers.

Tiny checkpoints never reach the kernels' large tiles, split contexts or cuBLAS's kernels for large GEMMs. The yardstick
is the error of transformers itself in bfloat16. It prints a row of the table, as JSON, for each way of serving.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import PACK, Row, Server, Step, verdict, write_tokenizer

OUTPUT = 24
# Each variant's flags, and its largest mean error as a multiple of that of transformers in bfloat16. E4M3 has 4 bits
# fewer, in the weights as well as in the activations.
VARIANTS: dict[str, tuple[list[str], float]] = {
    "defaults": ([], 2),
    "eager chunks": (["--max-num-batched-tokens", "700", "--enforce-eager"], 2),
    "FP8": (["--quantization", "fp8"], 32),
}
TOY_WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
TOY_DELTA_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def make(release: str, layers: int, toy: bool, folder: Path) -> tuple[Any, Any]:
    """Saves a model, and returns it in bfloat16 and in float32, with the same weights."""
    stored = json.loads((PACK / "releases" / release / "config.json").read_text())
    sizes = stored.get("text_config", stored) | {"num_hidden_layers": layers, "vocab_size": 512 if toy else 32768}
    sizes |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    if "layer_types" in sizes:
        sizes["layer_types"] = sizes["layer_types"][:layers]
    if toy:
        sizes |= TOY_WIDTHS | (TOY_DELTA_HEADS if "linear_num_key_heads" in sizes else {})
    device, load = "cpu" if toy else "cuda", transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        load.from_config(transformers.AutoConfig.for_model(**sizes), dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    rounded, exact = (load.from_pretrained(folder, dtype=dtype).to(device) for dtype in (torch.bfloat16, torch.float32))
    return rounded, exact


def reference(model: Any, tokens: list[int]) -> Any:
    """The logprob of each token but the first."""
    with torch.no_grad():
        ids = torch.tensor(tokens, device=model.device)
        logits = model(ids[None], use_cache=False).logits[0, :-1].float()
        return -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").cpu()


def served(server: Server, prompts: list[list[int]]) -> tuple[list[int], list[float]]:
    """The first prompt with its reply, and the logprob of each token but the first."""
    choice = server.complete(prompts, OUTPUT, logprobs=0, prompt_logprobs=0, return_token_ids=True)["choices"][0]
    given = [entry[str(token)]["logprob"] for token, entry in zip(prompts[0][1:], choice["prompt_logprobs"][1:])]
    return prompts[0] + choice["token_ids"], given + choice["logprobs"]["token_logprobs"]


def check(release: str, layers: int, seconds: float, toy: bool, folder: Path) -> Iterator[Row]:
    step, length = Step(f"real widths {release}", seconds), 90 if toy else 9000
    rounded, exact = make(release, layers, toy, folder)
    prompt = random.Random(0).choices(range(2, exact.config.vocab_size), k=length)
    yardstick = (reference(rounded, prompt) - reference(exact, prompt)).abs().mean().item()
    yield Row(step.name, "", f"{layers} layers, {length} tokens; transformers in bfloat16 is off by {yardstick:.4f}")
    serving = ["--max-model-len", str(length + OUTPUT), "--kv-cache-memory-bytes", "4G", "--no-enable-prefix-caching"]
    for name, (flags, most) in VARIANTS.items():
        with step.server([folder, *serving, "--max-num-seqs", "4", *flags]) as server:
            tokens, logprobs = served(server, [prompt])
            batch = [prompt[: length // part] for part in (30, 15, 45, 10)]
            alone, beside = served(server, batch[:1]), served(server, batch)
        errors = (torch.tensor(logprobs) - reference(exact, tokens)).abs()
        prefill, decode = errors[:-OUTPUT].mean().item(), errors[-OUTPUT:].mean().item()
        batched = "the same" if alone == beside else "other logprobs" if alone[0] == beside[0] else "other tokens"
        text = f"off by {prefill:.4f} in prefill and {decode:.4f} in decode, {errors.max():.3f} at worst; batched: {batched}"
        # The mean of so few decoded tokens is less certain.
        passed = prefill <= most * yardstick and decode <= 2 * most * yardstick
        yield Row(f"{step.name}, {name}", verdict(passed), text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("layers", type=int)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--toy", action="store_true", help="small widths, and PyTorch on the CPU")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for row in check(args.release, args.layers, args.seconds, args.toy, Path(scratch)):
            print(json.dumps(row), flush=True)
