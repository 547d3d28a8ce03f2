"""Kernels whose PTX Triton writes: its choice of instructions and register layouts owes nothing to us."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def product(a, b, out, n, k, B_BY_ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * k + inner[None, :], inner[None, :] < k, 0.0)
        if B_BY_ROWS:
            right = tl.load(b + inner[:, None] * n + columns[None, :], inner[:, None] < k, 0.0)
        else:
            right = tl.load(b + inner[:, None] + columns[None, :] * k, inner[:, None] < k, 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * n + columns[None, :], sums)


@triton.jit
def chained(a, b, c, out, TILE: tl.constexpr):
    """The first product stays in registers, as attention's probabilities do."""
    places = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    first = tl.dot(tl.load(a + places), tl.load(b + places))
    tl.store(out + places, tl.dot(first.to(tl.bfloat16), tl.load(c + places)))


@triton.jit
def softmax(scores, out, width, SPAN: tl.constexpr):
    columns = tl.arange(0, SPAN)
    places = tl.program_id(0) * width + columns
    row = tl.load(scores + places, columns < width, float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, weights / tl.sum(weights, 0), columns < width)


def compile_for(architecture, kernel, types, constants):
    """Compiles with the promise that every pointer and size is a multiple of 16, which unlocks cp.async."""
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32))
