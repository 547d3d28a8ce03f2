"""Counts what the kernels of a decode step of one row do, for a layer or two of real models. It needs the simulator."""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import full_size
from harness import PACK, Step

# The limits of an H100's multiprocessor. The driver takes a KiB of its shared memory for each block.
REGISTERS, SHARED_BYTES, WARPS = 65536, 228 << 10, 64
VOCABULARY = 4096
Launch = dict[str, int]


def registers() -> dict[str, int]:
    pattern = r"entry function '(\w+)' for 'sm_90'.*?Used (\d+) registers"
    return {name: int(count) for name, count in re.findall(pattern, (PACK / "ptxas.log").read_text(), re.DOTALL)}


def resident_blocks(launch: Launch, registers_each: int) -> int:
    warps = -(-launch["threads"] // 32)
    # A warp gets its registers 256 at a time.
    by_registers = REGISTERS // (-(-registers_each // 8) * 256 * warps)
    return min(by_registers, SHARED_BYTES // (launch["shared"] + 1024), WARPS // warps, 32)


def flags(model: full_size.Model, **more: object) -> list[str]:
    sizes: dict[str, object] = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, **more}
    if model.delta_heads:
        sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    overrides = json.dumps({"text_config": sizes} if model.release else sizes)
    words = ["--load-format", "dummy", "--enforce-eager", "--language-model-only", "--hf-overrides", overrides]
    return [*words, "--max-model-len", "64", "--max-num-batched-tokens", "1", "--num-gpu-blocks-override", "4096"]


def decode_step(model: full_size.Model) -> tuple[dict[str, list[Launch]], float]:
    """The launches by their kernel, and the least bytes that the step could move."""
    with tempfile.TemporaryDirectory() as folder:
        model.write(Path(folder))
        os.environ["GPU_SIM_CENSUS"] = str(log := Path(folder, "census"))
        with Step("census", 1200).server([folder, *flags(model)]) as server:
            log.write_text("")
            server.seconds([[0]], 1)
            weight_bytes = full_size.weight_bytes(server)
        launches = defaultdict(list)
        for name, *counts in map(str.split, log.read_text().splitlines()):
            launches[name].append({key: int(value) for key, value in (count.split("=") for count in counts)})
        if model.experts:
            # The log's figure is too coarse to take the idle experts off. Both routers still have a row for each.
            with Step("census", 1200).server([folder, *flags(model, num_experts=model.experts.chosen)]) as server:
                weight_bytes = full_size.weight_bytes(server)
            weight_bytes += 2 * (model.experts.total - model.experts.chosen) * model.hidden * 2
    # Four layers have one with attention, and three states.
    twin = replace(model, experts=None, vocabulary=VOCABULARY, layers=4 if model.delta_heads else 1)
    states = 4 * twin.state_numbers()
    # A sequence's first step writes its state, and reads none.
    return launches, twin.step_bytes(weight_bytes, 1, 1) - 2 * states + states / 3


def report(model: full_size.Model) -> None:
    (launches, least), used, moved = decode_step(model), registers(), 0
    print(f"\n{model.name}")
    print(f"{'':26}launches  fewest blocks  registers  blocks/SM    MB moved  16-byte loads  bank conflicts")
    for name, all_of_it in launches.items():
        total = {key: sum(launch[key] for launch in all_of_it) for key in all_of_it[0]}
        own, smallest = total["read"] + total["written"], min(all_of_it, key=lambda launch: launch["blocks"])
        moved += own
        print(
            f"{name:26}{len(all_of_it):8}{smallest['blocks']:15}{used[name]:11}{resident_blocks(smallest, used[name]):11}"
            f"{own / 1e6:12.2f}{total['wide'] / max(total['loaded'], 1):15.0%}"
            f"{total['conflicts'] / max(total['turns'], 1):16.0%}"
        )
    print(f"{moved / 1e6:.1f} MB in all, {moved / least:.3f} times the least", flush=True)


if __name__ == "__main__":
    if "GPU_SIM_CARD" not in os.environ:
        sys.exit("usage: with-gpu-sim sm_90 python3 census.py [PART_OF_NAME]")
    for each in full_size.MODELS:
        if (each.family == "Qwen2" or each.release) and all(word in each.name for word in sys.argv[1:]):
            report(each)
