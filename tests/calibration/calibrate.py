"""Checks the simulator's reading of PTX against kernels that Triton and CUTLASS wrote.

usage: scripts/with-cuda scripts/with-gpu-sim sm_90 python tests/calibration/calibrate.py
"""

import ctypes
import importlib.util
import math
import operator
import os
import random
import struct
import subprocess
import sys
import tempfile
from ctypes import c_int, c_uint64
from pathlib import Path

import triton_kernels
from driver import Driver

# Relative to the largest result. The inputs are exact, so only single-precision sums and exponents can err.
TOLERANCE = 1e-5
TILE = 64
# Triton's name for E4M3.
FP8 = "fp8e4nv"


def numbers(count, kind, scale=1):
    """Random numbers that a narrow type holds exactly, and their bytes."""
    if kind == FP8:
        codes = bytes(random.choices([code for code in range(256) if code & 0x7F != 0x7F], k=count))
        # In a half's sign and low exponent bits, an E4M3 code reads as 2^-8 of its value.
        halves = struct.pack(f"<{count}H", *((code & 0x80) << 8 | (code & 0x7F) << 7 for code in codes))
        return [256 * value for value in struct.unpack(f"<{count}e", halves)], codes
    values = [random.uniform(-scale, scale) for _ in range(count)]
    if kind == "fp16":
        data = struct.pack(f"<{count}e", *values)
        return struct.unpack(f"<{count}e", data), data
    halves = [struct.pack("<f", value)[2:] for value in values]
    return [struct.unpack("<f", b"\0\0" + half)[0] for half in halves], b"".join(halves)


def plain_product(a, b, n, k, b_by_rows):
    rows = [a[start : start + k] for start in range(0, len(a), k)]
    columns = [b[column::n] if b_by_rows else b[column * k :][:k] for column in range(n)]
    return [sum(map(operator.mul, row, column)) for row in rows for column in columns]


def launch_triton(driver, kernel, grid, arguments, instructions):
    require(kernel.asm["ptx"], instructions)
    # Triton adds two pointers to scratch memory, which these kernels do not use.
    arguments = [*arguments, c_uint64(), c_uint64()]
    threads = 32 * kernel.metadata.num_warps
    # Triton relies on where a card puts a kernel's only shared variable. The simulator gives what is declared.
    ptx = kernel.asm["ptx"].replace(".align 16 .b8 global_smem", ".align 1024 .b8 global_smem")
    driver.launch(ptx, kernel.metadata.name, grid, threads, kernel.metadata.shared, arguments)


def require(ptx, instructions):
    """A compiler that stopped emitting an instruction would leave it uncalibrated."""
    if missing := [instruction for instruction in instructions if instruction not in ptx]:
        raise RuntimeError(f"the kernel does not use {missing}")


def triton_product(driver, kind, b_by_rows, hopper=False):
    # The depth is not a whole number of tiles, so that cp.async has to fill with zeros.
    m, n, k = 128, 192, 176
    constants = {"B_BY_ROWS": b_by_rows, "TILE": TILE, "DEPTH": 64 if hopper else 32}
    types = [f"*{kind}", f"*{kind}", "*fp32", "i32", "i32"]
    architecture = 90 if hopper else 89 if kind == FP8 else 80
    kernel = triton_kernels.compile_for(architecture, triton_kernels.product, types, constants)
    (a, a_bytes), (b, b_bytes), out = numbers(m * k, kind), numbers(k * n, kind), driver.allocate(4 * m * n)
    arguments = [driver.upload(a_bytes), driver.upload(b_bytes), out, c_int(n), c_int(k)]
    mma = "m16n8k32.row.col.f32.e4m3.e4m3.f32" if kind == FP8 else "mma.sync"
    instructions = [mma, "cp.async", "x4.trans" if b_by_rows else "ldmatrix"]
    if hopper:
        instructions = ["wgmma.mma_async", "wgmma.wait_group", "cp.async"]
    launch_triton(driver, kernel, (m // TILE, n // TILE), arguments, instructions)
    return driver.download_floats(out, m * n), plain_product(a, b, n, k, b_by_rows)


def triton_chained(driver):
    kernel = triton_kernels.compile_for(90, triton_kernels.chained, ["*bf16"] * 3 + ["*fp32"], {"TILE": TILE})
    # Small integers, so that the first product is exact in BF16.
    a, b, c = matrices = [random.choices([-1, 0, 1, 2], k=TILE * TILE) for _ in range(3)]
    inputs = [driver.upload(b"".join(struct.pack("<f", value)[2:] for value in matrix)) for matrix in matrices]
    out = driver.allocate(4 * TILE * TILE)
    launch_triton(driver, kernel, (1, 1), [*inputs, out], ["wgmma.mma_async", "}, {%r", "fence.proxy.async"])
    first = plain_product(a, b, TILE, TILE, b_by_rows=True)
    return driver.download_floats(out, TILE * TILE), plain_product(first, c, TILE, TILE, b_by_rows=True)


def triton_softmax(driver):
    rows, width = 5, 912
    kernel = triton_kernels.compile_for(80, triton_kernels.softmax, ["*bf16", "*fp32", "i32"], {"SPAN": 1024})
    (scores, data), out = numbers(rows * width, "bf16", scale=4), driver.allocate(4 * rows * width)
    launch_triton(driver, kernel, (rows, 1), [driver.upload(data), out, c_int(width)], ["shfl.sync", "ex2"])
    weights = [list(map(math.exp, scores[row * width :][:width])) for row in range(rows)]
    expected = [weight / total for row, total in zip(weights, map(sum, weights), strict=True) for weight in row]
    return driver.download_floats(out, rows * width), expected


def compile_both_ways(name, folder, options):
    """A file's kernel as PTX, and its host code as a library."""
    source = Path(__file__).with_name(f"{name}.cu")
    nvcc = ["nvcc", "-std=c++17", "-O3", "-w", *options, source]
    subprocess.run([*nvcc, "-DKERNEL", "-ptx", "-o", folder / f"{name}.ptx"], check=True)
    subprocess.run([*nvcc, "-shared", "-Xcompiler=-fPIC", "-o", folder / f"{name}.so"], check=True)
    return (folder / f"{name}.ptx").read_text(), ctypes.CDLL(folder / f"{name}.so")


def cutlass_options(architecture):
    cutlass = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source/include"
    return ["--expt-relaxed-constexpr", f"-arch=compute_{architecture}", f"-I{cutlass}"]


def cutlass_pipeline(driver, folder):
    source = Path(__file__).with_name("cutlass_pipeline.cu")
    options = ["-std=c++17", "-O3", "-w", "-DNDEBUG", *cutlass_options("90a")]
    subprocess.run(["nvcc", *options, source, "-ptx", "-o", folder / "pipeline.ptx"], check=True)
    ptx = (folder / "pipeline.ptx").read_text()
    require(ptx, ["mbarrier.init", "mbarrier.try_wait.parity", "mbarrier.arrive", "cp.async.mbarrier.arrive.noinc"])
    count, out = 20, driver.allocate(4 * 32)
    rows, _ = numbers(32 * count, "bf16")
    data = driver.upload(struct.pack(f"<{len(rows)}f", *rows))
    driver.launch(ptx, "sum_rows", (1, 1), 64, 0, [data, out, c_int(count)])
    return driver.download_floats(out, 32), [sum(rows[lane::32]) for lane in range(32)]


def cutlass_product(driver, folder):
    ptx, host = compile_both_ways("cutlass_gemm", folder, cutlass_options(80))
    require(ptx, ["mma.sync", "cp.async", "ldmatrix"])

    # No size is a whole number of tiles.
    m, n, k = 150, 136, 200
    (a, a_bytes), (b, b_bytes), out = numbers(m * k, "bf16"), numbers(k * n, "bf16"), driver.allocate(4 * m * n)
    argument, launch = ctypes.create_string_buffer(4096), (ctypes.c_uint * 4)()
    host.plan(m, n, k, driver.upload(a_bytes), driver.upload(b_bytes), out, argument, launch)
    *grid, threads, shared = launch
    driver.launch(ptx, "product", grid, threads, shared, [argument])
    return driver.download_floats(out, m * n), plain_product(a, b, n, k, b_by_rows=False)


def e4m3_rounding_agrees(driver, folder):
    ptx, host = compile_both_ways("e4m3_rounding", folder, ["-arch=compute_89"])
    require(ptx, ["cvt.rn.satfinite.e4m3x2.f32"])
    # Every code and every tie ends in 16 zero bits, so this takes each of them and both its neighbours.
    words = [top << 16 | low for top in range(1 << 16) for low in (0, 1, 0x8000, 0xFFFF)]
    random.shuffle(words)
    data, count, threads = struct.pack(f"<{len(words)}I", *words), len(words), 256
    out, expected = driver.allocate(count), ctypes.create_string_buffer(count)
    driver.launch(ptx, "round_pairs", (count // 2 // threads, 1), threads, 0, [driver.upload(data), out])
    host.round_pairs(data, expected, count // 2)
    wrong = sum(map(operator.ne, driver.download(out, count), expected.raw))
    print(f"{'FAIL' if wrong else 'ok':4} rounding to E4M3: {wrong} of {count} codes differ from the host's")
    return wrong == 0


def agrees(driver, name, found, expected):
    errors = [abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)]
    error = math.inf if any(map(math.isnan, errors)) else max(errors) / max(map(abs, expected))
    verdict = "ok" if error <= TOLERANCE else "FAIL"
    print(f"{verdict:4} {name}: error {error:.1e}, in {driver.milliseconds:.1f} ms", flush=True)
    return error <= TOLERANCE


def main():
    random.seed(0)
    driver, verdicts = Driver(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        for kind in ["bf16", "fp16"]:
            for layout in ["rows", "columns"]:
                results = triton_product(driver, kind, b_by_rows=layout == "rows")
                verdicts.append(agrees(driver, f"Triton {kind} product, B by {layout}", *results))
                results = triton_product(driver, kind, b_by_rows=layout == "rows", hopper=True)
                verdicts.append(agrees(driver, f"Triton {kind} wgmma, B by {layout}", *results))
        verdicts.append(agrees(driver, "Triton wgmma, A in registers", *triton_chained(driver)))
        verdicts.append(agrees(driver, "CUTLASS pipeline", *cutlass_pipeline(driver, Path(folder))))
        verdicts.append(agrees(driver, "Triton E4M3 product", *triton_product(driver, FP8, b_by_rows=False)))
        verdicts.append(agrees(driver, "Triton softmax", *triton_softmax(driver)))
        verdicts.append(agrees(driver, "CUTLASS bf16 product", *cutlass_product(driver, Path(folder))))
        verdicts.append(e4m3_rounding_agrees(driver, Path(folder)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
