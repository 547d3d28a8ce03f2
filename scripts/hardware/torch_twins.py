"""usage: torch_twins.py DEVICE KERNELS

Times PyTorch at the shapes in KERNELS, a list from `sconce doctor --json`, and in the same way: replayed from a
graph, over more data than L2 holds. It prints [index, seconds] for each kernel that has a twin.
"""

import contextlib
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], object]
DEVICE = sys.argv[1]
CALLS, WORKING_SET = (16, 256 << 20) if DEVICE == "cuda" else (1, 1)


def noise(*shape: int) -> torch.Tensor:
    return (torch.rand(shape, dtype=torch.bfloat16, device=DEVICE) - 0.5) / 16


def copies(size: int, make: Callable[[], Call]) -> list[Call]:
    return [make() for _ in range(min(math.ceil(WORKING_SET / size), 8 * CALLS))]


def linear(rows: int, outputs: int, inputs: int) -> list[Call]:
    x = noise(rows, inputs)

    def make() -> Call:
        weight = noise(outputs, inputs)
        return lambda: functional.linear(x, weight)

    return copies(2 * outputs * inputs, make)


def linear_fp8_rows(rows: int, outputs: int, inputs: int) -> list[Call]:
    """With scales for rows, and activations that are rounded already."""
    x, x_scales = noise(rows, inputs).to(torch.float8_e4m3fn), torch.ones(rows, 1, device=DEVICE)

    def make() -> Call:
        weight, scales = noise(outputs, inputs).to(x.dtype).t(), torch.ones(1, outputs, device=DEVICE)
        return lambda: torch._scaled_mm(x, weight, x_scales, scales, out_dtype=torch.bfloat16)

    return copies(outputs * inputs, make)


def attention(sequences: int, rows: int, keys: int, heads: int, kv_heads: int, head_dim: int) -> list[Call]:
    """SDPA has the easier job: its keys are contiguous, not paged."""
    queries = noise(sequences, heads, rows, head_dim)

    def make() -> Call:
        k, v = noise(2, sequences, kv_heads, keys, head_dim)
        return lambda: functional.scaled_dot_product_attention(queries, k, v, is_causal=rows > 1, enable_gqa=True)

    return copies(4 * sequences * keys * kv_heads * head_dim, make)


def embedding(rows: int, width: int) -> list[Call]:
    table, ids = noise(rows, width), torch.arange(rows, device=DEVICE)
    return [lambda: functional.embedding(ids, table)]


def add_norm(rows: int, width: int) -> list[Call]:
    x, residual, weight = noise(rows, width), noise(rows, width), noise(width)
    return [lambda: functional.rms_norm(x + residual, [width], weight, 1e-6)]


def gated_activation(rows: int, width: int) -> list[Call]:
    gate, up = noise(rows, 2 * width).chunk(2, dim=1)
    return [lambda: functional.silu(gate) * up]


def sample_greedy(rows: int, vocabulary: int) -> list[Call]:
    logits = noise(rows, vocabulary).float()
    return [lambda: logits.argmax(dim=1)]


def sample_filtered(rows: int, vocabulary: int) -> list[Call]:
    """Only the sort and the sums that top-p takes in PyTorch."""
    logits = noise(rows, vocabulary).float()
    return [lambda: logits.sort(dim=1).values.softmax(dim=1).cumsum(dim=1)]


def seconds(calls: list[Call]) -> float:
    calls = calls * math.ceil(CALLS / len(calls))

    def run() -> None:
        for call in calls:
            call()

    run()
    replay, wait = run, torch.get_device_module(DEVICE).synchronize
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay
    times = []
    for _ in range(5):
        wait()
        began = time.perf_counter()
        replay()
        wait()
        times.append(time.perf_counter() - began)
    return statistics.median(times) / len(calls)


def fastest_attention(calls: list[Call]) -> float:
    """PyTorch's own choice of back end is not always its fastest."""
    times = [seconds(calls)]
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):
            times.append(seconds(calls))
    return min(times)


TWINS: dict[str, Callable[..., list[Call]]] = {
    "linear": linear,
    "linear_fp8_rows": linear_fp8_rows,
    # These two have no twin that runs on every card, so they stand beside the same FP8 product.
    "linear_fp8_blocks": linear_fp8_rows,
    "linear_nvfp4": linear_fp8_rows,
    "linear_int4": linear,
    "attention": attention,
    "embedding": embedding,
    "add_norm": add_norm,
    "gated_activation": gated_activation,
    "sample_greedy": sample_greedy,
    "sample_filtered": sample_filtered,
}

for index, kernel in enumerate(json.loads(sys.argv[2])):
    if twin := TWINS.get(kernel["kernel"]):
        try:
            measure = fastest_attention if twin is attention else seconds
            print(json.dumps([index, measure(twin(**kernel["shape"]))]), flush=True)
        except RuntimeError:
            traceback.print_exc()
