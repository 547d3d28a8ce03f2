"""Holds `--dry-run` on the configs of real releases to their published sizes.

usage: plans.py SCONCE_BINARY SUITES_FOLDER
"""

import re
import subprocess
import sys
from pathlib import Path

LLAMA_70B = (
    '--hf-overrides {"hidden_size":8192,"intermediate_size":28672,"num_hidden_layers":80,"num_attention_heads":64}'
)
# The card, more flags, and the GiB of weights that stay on each, from the parameter counts and the formats' bits.
PLANS: list[tuple[str, str, str, float]] = [
    ("Qwen3-30B-A3B", "80G", "", 56.9),
    ("Qwen3.5-35B-A3B", "140G", "", 65.4),
    ("Qwen3.5-35B-A3B-FP8", "80G", "", 34.2),
    ("Qwen3.5-35B-A3B-GPTQ-Int4", "32G", "", 20.9),
    ("Qwen3.5-35B-A3B-GPTQ-Int4", "16G", "--cpu-offload-gb 12 --max-model-len 65536", 8.9),
    ("nvidia-Qwen3.6-35B-A3B-NVFP4", "32G", "", 20.4),
    ("nvidia-Qwen3-235B-A22B-NVFP4", "180G", "", 125.2),
    ("nvidia-Qwen3-235B-A22B-NVFP4", "80G", "-tp 4", 31.4),
    ("nvidia-Qwen3-235B-A22B-NVFP4", "80G", "-tp 4 -ep", 31.4),
    ("Llama-3.1-8B-Instruct", "80G", f"{LLAMA_70B} -tp 2 --max-model-len 16384", 65.7),
    ("Llama-3.1-8B-Instruct", "80G", f"{LLAMA_70B} -tp 4", 32.9),
    ("Qwen3-VL-8B-Instruct", "80G", "", 16.3),
    ("gemma-4-31B-it", "140G", "", 58.3),
    ("gemma-4-26B-A4B", "80G", "", 48.1),
    ("gemma-4-E2B-it", "24G", "", 9.0),
    ("gpt-oss-20b", "24G", "", 13.4),
]


def main() -> None:
    sconce, suites = sys.argv[1], Path(sys.argv[2])
    for release, card, flags, expected in PLANS:
        command = [sconce, "serve", str(suites / "checkpoints" / release), "--dry-run", "--dry-run-gpu", card]
        command += ["--load-format", "dummy", "--tokenizer", str(suites / "oracle/tiny/qwen3.5"), "--port", "0"]
        run = subprocess.run([*command, *flags.split()], capture_output=True, text=True, check=False)
        log = run.stdout + run.stderr
        assert run.returncode == 0, log
        weights = float(re.findall(r": (\S+) GiB of weights,", log)[0])
        assert abs(weights / expected - 1) < 0.01, log
        assert "--cpu-offload-gb" not in flags or "Offloading 12.00 GiB of experts" in log, log
        print(f"{release} on {card}: {weights} GiB of weights")


if __name__ == "__main__":
    main()
