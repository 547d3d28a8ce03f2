"""Compares sconce's tokens with those of transformers' AutoTokenizer, both ways, over seeded texts.

usage: tokenizing.py SCONCE_BINARY TINY_FOLDER

It takes the real tokenizers of SmolLM2 and GPT-2 from the hub, and those of the tiny checkpoints. Each is tried as it
is, and as checkpoints have it that another version or another class has saved.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

Json = dict[str, Any]
Files = dict[str, Json]

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
TEXTS = 60
PIECES = [
    *(
        "The quick fox",
        "hi",
        " hi",
        "I'll",
        "DON'T",
        " ",
        "  ",
        "\n",
        "\r\n\r\n",
        "\t",
        "7",
        "  2024",
        "3.14",
        "...",
        "▁",
    ),
    *(
        "def f(x):\n    return x**2",
        "é",
        "e\u0301",
        "Grüße",
        "किताब",
        "ที่นี่",
        "世界",
        "مَرحبا",
        "🦙",
        "👩\u200d💻",
        "\x00",
        "\xa0",
    ),
    *("<new>", " <late> ", "<s>", "</s>", "<think>", "<|endoftext|>", "<mask>"),
]


def read(folder: Path) -> Files:
    return {name: json.loads((folder / name).read_text()) for name in FILES if (folder / name).exists()}


def changed(files: Files, model_type: str | None = None, without: str = "", **settings: object) -> Files:
    config = {key: value for key, value in files["tokenizer_config.json"].items() if key not in without.split()}
    model = {"model_type": model_type or files["config.json"]["model_type"]}
    return files | {"config.json": model, "tokenizer_config.json": config | settings}


def as_llama_2(gemma: Files) -> Files:
    """A SentencePiece vocabulary in the layout of Llama 2's files."""
    file = gemma["tokenizer.json"]
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, file["normalizer"]]}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoder = {"type": "Sequence", "decoders": [*file["decoder"]["decoders"], strip]}
    file = file | {"normalizer": normalizer, "pre_tokenizer": None, "decoder": decoder}
    return changed(gemma | {"tokenizer.json": file}, "llama", tokenizer_class="LlamaTokenizerFast")


def with_new_tokens(files: Files) -> Files:
    """Tokens that only the config has, and other flags for one that the file has too."""
    listed = files["tokenizer_config.json"]["added_tokens_decoder"]
    last = max(token["id"] for token in files["tokenizer.json"]["added_tokens"])
    new = {
        str(last + 2): {"content": "<late>", "lstrip": True, "rstrip": True, "special": False},
        str(last + 1): {"content": "<new>", "special": True},
        str(last): listed[str(last)] | {"rstrip": True},
    }
    return changed(files, added_tokens_decoder=listed | new, pad_token="<mask>")


def variants(tiny: Path) -> Iterator[tuple[str, Files]]:
    smol, gpt2 = (
        read(Path(snapshot_download(name, allow_patterns=FILES)))
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
    )
    own = {name: read(tiny / name) for name in ("llama", "qwen2", "qwen3", "qwen3.5", "gemma3")}
    llama, llama_2 = own["llama"], as_llama_2(own["gemma3"])
    yield from own.items()
    yield "SmolLM2", smol
    yield "SmolLM2 as it stands", changed(smol, tokenizer_class="PreTrainedTokenizerFast")
    yield "SmolLM2 under Qwen2", changed(smol, "qwen2", tokenizer_class="LlamaTokenizerFast")
    yield "SmolLM2 under Qwen3.5", changed(smol, "qwen3_5", tokenizer_class="Qwen2Tokenizer")
    yield "GPT-2 with a prefix space", changed(gpt2, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    yield "Qwen3 without a class", changed(llama, "qwen3", without="tokenizer_class")
    yield "Llama 2", llama_2
    yield "Llama 2, legacy", changed(llama_2, legacy=True)
    yield "Llama 2 without a prefix space", changed(llama_2, add_prefix_space=False, add_eos_token=True)
    yield "Llama 2 under Mistral", changed(llama_2, "mistral")
    yield "split special tokens", changed(own["qwen3"], split_special_tokens=True)
    for name in ("llama", "qwen3", "gemma3"):
        yield f"{name} with new tokens", with_new_tokens(own[name])
    size = len(llama["tokenizer.json"]["model"]["vocab"]) + len(llama["tokenizer.json"]["added_tokens"])
    older = {
        "added_tokens.json": {"<late>": size + 1, "<new>": size},
        "special_tokens_map.json": {"eos_token": {"content": "</s>", "lstrip": True}, "mask_token": "<mask>"},
    }
    yield "older files", changed(llama, without="added_tokens_decoder") | older


@contextmanager
def served(sconce: str, model: Path, tokenizer: str) -> Iterator[httpx.Client]:
    command = [sconce, "serve", str(model), "--tokenizer", tokenizer, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stdout or () if (found := re.search(r"http://127\S+:\d+", line)))
            with httpx.Client(base_url=url, trust_env=False) as server:
                yield server
        finally:
            process.kill()


def differences(name: str, folder: str, server: httpx.Client) -> Iterator[str]:
    theirs, rng = AutoTokenizer.from_pretrained(folder), random.Random(name)
    added = sorted(theirs.get_added_vocab())
    for index in range(TEXTS):
        pieces = rng.choices(PIECES, k=rng.randrange(12)) + rng.choices(added, k=rng.randrange(3))
        text, special = "".join(rng.sample(pieces, len(pieces))), index % 2 == 0
        wanted = theirs.encode(text, add_special_tokens=special)
        got = server.post("/tokenize", json={"prompt": text, "add_special_tokens": special}).json().get("tokens")
        back = server.post("/detokenize", json={"tokens": wanted}).json().get("prompt")
        if (got, back) != (wanted, theirs.decode(wanted)):
            yield f"FAIL {name}: {text!r}\n  transformers {wanted} {theirs.decode(wanted)!r}\n  sconce       {got} {back!r}"


def main() -> int:
    sconce, tiny = sys.argv[1], Path(sys.argv[2])
    tried = failed = 0
    for name, files in variants(tiny):
        with tempfile.TemporaryDirectory() as folder:
            for file, contents in files.items():
                Path(folder, file).write_text(json.dumps(contents))
            with served(sconce, tiny / "llama", folder) as server:
                found = list(differences(name, folder, server))
        tried, failed = tried + 1, failed + len(found)
        for difference in found[:3]:
            print(difference)
    print(f"tokenizers: {tried} with {TEXTS} texts each, {failed} differ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
