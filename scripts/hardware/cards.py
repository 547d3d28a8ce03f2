"""Checks that take every card of the machine, and the KV cache's way back from host memory."""

import ctypes
from collections.abc import Iterator

from full_size import TOY, Model, workload_seconds
from harness import Row, Step, verdict

# A quarter of its layers, so that one card holds it too.
LLAMA = Model("Llama-70B, 20 layers", "Llama", 20, 8192, 28672, 64, 8, 128_256)


def count() -> int:
    try:
        driver, cards = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(cards)) else cards.value


def scaling(model: Model, cards: int, step: Step) -> Iterator[Row]:
    alone: dict[str, float] = {}
    for ranks in (size for size in (1, 2, 4, 8) if size <= cards and model.heads % size == 0):
        times = workload_seconds(model, step, ["-tp", str(ranks)])
        alone = alone or times
        for work, seconds in times.items():
            text = f"{seconds * 1e3:.2f} ms, {alone[work] / seconds:.2f} times one card's speed"
            yield Row(f"{model.name} -tp {ranks} {work}", "", text)


def restoring(model: Model, step: Step) -> Iterator[Row]:
    tokens, gib = (257, "0.05") if model is TOY else (32_001, "16")
    # The card has room for one such prompt and a half, and for a few recurrent states.
    flags = ["--enable-prefix-caching", "--kv-offloading-size", gib, "--num-gpu-blocks-override"]
    flags.append(str(tokens * 3 // 32 + (106 if model is TOY else 600)))
    with model.serve(step, tokens + 15, flags) as server:
        first, *others = ([prompt] for prompt in model.prompts(3, tokens))
        computed = min(server.seconds(prompt, 1) for prompt in [first, *others])
        seconds, restored = server.seconds(first, 1), server.counter("vllm:external_prefix_cache_hits_total")
    text = f"{restored:.0f} tokens in {seconds * 1e3:.0f} ms, {computed / seconds:.1f} times as fast as computing them"
    yield Row(f"{model.name} restored", verdict(restored == tokens - 1), text)
