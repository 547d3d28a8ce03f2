"""Tests and times sconce on this machine's GPUs, goes on past failures, and prints one table.

It runs in the folder that scripts/pack-gpu makes. There it keeps logs/, and results.json, from which tables.py makes
the tables of the docs.
"""

import argparse
import functools
import json
import os
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cards
import full_size
import scenes
from harness import PACK, SCONCE, Row, SkippedError, Step, last_line, verdict

Check = Callable[[Step], Iterator[Row]]
# A check's name, the most seconds that it gets, and the check.
Planned = tuple[str, float, Check]
RESULTS = PACK / "results.json"
# Releases that are held to transformers, and how many of their layers: enough for one of each kind.
REAL_WIDTHS = {"Qwen2.5-7B-Instruct": 2, "Qwen3.8-27B": 4, "functiongemma-270m-it": 6}
GPU_TESTS = {"agreement": [], "models": ["gpu::"], "binary": ["gpu::"]}
WIDE = ["--linear-backend", "marlin", "--kv-cache-dtype", "bfloat16"]
# The checkpoints of the pack that two ranks can divide.
DIVISIBLE = {"gemma3", "gemma4", "gpt-oss", "qwen3.5", "qwen3.5-fp8", "qwen3.5-nvfp4"}
SANITIZED = [
    ("memcheck", "models", "gpu::windows"),
    ("racecheck", "agreement", "self_tests"),
    ("synccheck", "agreement", "self_tests"),
]


def doctor(report: dict[str, Any], step: Step) -> Iterator[Row]:
    _, output = step.run([SCONCE, "doctor", "--device", "cuda", "--json"])
    line = last_line(output, '"tests"')
    if not line.startswith("{"):
        raise RuntimeError(line)
    report.update(json.loads(line))
    if not report["device"]:
        raise RuntimeError("; ".join(report["errors"]))
    yield Row("device", "", report["device"])
    yield Row("build", "", report["cuda_kernels"])
    failed = [f"{test['name']} in {test['dtype']}: {test['result']}" for test in report["tests"] if not test["passed"]]
    yield Row("self-tests", verdict(not failed), "; ".join(failed) or f"{len(report['tests'])} passed")
    if not (speed := report["speed"]):
        raise RuntimeError(report["errors"][-1])
    yield Row("kernels", "", speed["choices"])
    yield Row(
        "ceilings", "", f"{speed['bytes_per_second'] / 1e9:.0f} GB/s, {speed['flops_per_second'] / 1e12:.1f} TFLOP/s"
    )


def beside_torch(report: dict[str, Any], toy: bool, step: Step) -> Iterator[Row]:
    kernels = (report.get("speed") or {}).get("kernels", [])
    command = [sys.executable, str(PACK / "torch_twins.py"), "cpu" if toy else "cuda", json.dumps(kernels)]
    output = step.run(command)[1] if step.seconds_left() else "no time was left"
    twins = dict(json.loads(line) for line in output.splitlines() if re.fullmatch(r"\[\d+, \S+\]", line))
    for index, kernel in enumerate(kernels):
        text = f"{kernel['seconds'] * 1e6:8.1f} us, {kernel['share_of_ceiling']:4.0%} of ceiling"
        if theirs := twins.get(index):
            text += f"; PyTorch {theirs * 1e6:8.1f} us, ratio {theirs / kernel['seconds']:.2f}"
        yield Row(f"{kernel['kernel']} {'x'.join(map(str, kernel['shape'].values()))}", "", text)
    if not twins:
        yield Row("PyTorch", "skipped", last_line(output))


def rust_tests(name: str, step: Step) -> Iterator[Row]:
    passed, output = step.run([PACK / "tests" / name, *GPU_TESTS[name], "--test-threads=4"])
    yield Row(step.name, verdict(passed), last_line(output, "test result"))


def oracle(checkpoint: Path, flags: list[str], tolerance: str, step: Step) -> Iterator[Row]:
    with step.server([checkpoint, "--kv-cache-memory-bytes", "64M", "--max-num-seqs", "16", *flags]) as server:
        options = ["--base-url", server.url, "--tolerance", tolerance]
        options += ["--mtp", "3"] if full_size.MTP in flags else []
        passed, output = step.run([sys.executable, PACK / "oracle/check.py", checkpoint, *options])
    yield Row(step.name, verdict(passed), last_line(output))


def sanitize(tool: str, tests: str, selection: str, step: Step) -> Iterator[Row]:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        yield Row(step.name, "skipped", "compute-sanitizer is not installed")
        return
    # cuBLAS's kernels are not ours to mend, and would take most of the time.
    options = ["--tool", tool, "--error-exitcode", "1"]
    options += [f"--kernel-name-exclude=kns={name}" for name in ("nvjet", "xmma", "cublas", "cutlass")]
    passed, output = step.run([sanitizer, *options, PACK / "tests" / tests, selection])
    if "Device not supported" in output:
        yield Row(step.name, "skipped", "compute-sanitizer does not support this device or sandbox")
    else:
        yield Row(step.name, verdict(passed), last_line(output, "SUMMARY"))


def real_widths(release: str, layers: int, toy: bool, step: Step) -> Iterator[Row]:
    """Runs real_widths.py in a process of its own, so that PyTorch gives the card's memory back."""
    options = [release, str(layers), f"{step.seconds_left():.0f}", *["--toy"] * toy]
    passed, output = step.run([sys.executable, PACK / "real_widths.py", *options])
    yield from (Row(*json.loads(line)) for line in output.splitlines() if line.startswith('["'))
    if not passed:
        raise (SkippedError if "ModuleNotFoundError" in output else RuntimeError)(last_line(output))


def oracles(checkpoint: Path) -> Iterator[Planned]:
    name, bind = f"oracle {checkpoint.name}", functools.partial
    tolerance = "quantized" if checkpoint.name.endswith(("fp8", "nvfp4")) else "bfloat16"
    yield name, 60, bind(oracle, checkpoint, [], tolerance)
    yield f"{name} eager, wide", 60, bind(oracle, checkpoint, ["--enforce-eager", *WIDE], "bfloat16")
    if checkpoint.name.startswith("qwen3.5"):
        yield f"{name} MTP", 60, bind(oracle, checkpoint, full_size.DRAFTS, tolerance)


def several_cards(checkpoints: list[Path], toy: bool) -> Iterator[Planned]:
    if (count := cards.count()) < 2:
        return
    for checkpoint in checkpoints[:1]:
        yield f"oracle -dp {count}", 60, functools.partial(oracle, checkpoint, ["-dp", str(count)], "bfloat16")
    for checkpoint in checkpoints:
        if checkpoint.name in DIVISIBLE:
            flags = ["-tp", "2", "-dp", str(count // 2), *WIDE]
            yield f"oracle {checkpoint.name} -tp 2", 60, functools.partial(oracle, checkpoint, flags, "bfloat16")
    model = full_size.TOY if toy else cards.LLAMA
    yield f"scaling {model.name}", 200, functools.partial(cards.scaling, model, count)


def checks(report: dict[str, Any], toy: bool) -> Iterator[Planned]:
    """What matters most comes first, in case time runs out."""
    bind = functools.partial
    models, plays = ([full_size.TOY], scenes.TOY_PLAYS) if toy else (full_size.MODELS, scenes.PLAYS)
    checkpoints = sorted(PACK.glob("oracle/tiny/*"), key=lambda path: (path.name != "qwen2", path.name))
    tiny = [check for checkpoint in checkpoints for check in oracles(checkpoint)]
    timed: list[Planned] = [(model.name, 100, bind(full_size.measure, model, report)) for model in models]
    traced: list[Planned] = [(f"timeline {play.name}", 70, bind(scenes.trace, play)) for play in plays]

    yield "doctor", 240 if toy else 60, bind(doctor, report)
    yield from [*tiny[:1], timed[0], traced[0]]
    yield from several_cards(checkpoints, toy)
    for release, layers in REAL_WIDTHS.items():
        yield f"real widths {release}", 100, bind(real_widths, release, layers, toy)
    yield from tiny[1:]
    for name in GPU_TESTS:
        yield f"tests {name}", 90, bind(rust_tests, name)
    yield "memcheck agreement", 60, bind(sanitize, "memcheck", "agreement", "self_tests")
    yield from timed[1:]
    yield "PyTorch", 70, bind(beside_torch, report, toy)
    for model in models:
        if model.saturation:
            yield f"saturated {model.name}", 100, bind(full_size.saturate, model, *model.saturation)
        if model.delta_heads:
            yield f"drafts {model.name}", 100, bind(full_size.draft, model)
    hybrid = models[0 if toy else 2]
    yield f"restored {hybrid.name}", 100, bind(cards.restoring, hybrid)
    yield f"invariant {models[0].name}", 100, bind(full_size.invariant, models[0])
    yield from traced[1:]
    for play in plays:
        yield f"scenes {play.name}", 70, bind(scenes.measure, play)
    for tool, tests, selection in SANITIZED:
        yield f"{tool} {tests}", 60, bind(sanitize, tool, tests, selection)


def outcome(check: Check, step: Step) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(check(step))
    except SkippedError as error:
        rows.append(Row(step.name, "skipped", str(error)))
    except Exception as error:  # noqa: BLE001 - whatever fails, the other checks still count.
        rows.append(Row(step.name, verdict(False), f"{type(error).__name__}: {error}"))
    return rows


def extend_path(variable: str, *folders: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *folders]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model and PyTorch's CPU, to try the pack")
    parser.add_argument("--only", default="", metavar="TEXT", help="the doctor, and checks with this in their name")
    parser.add_argument("--seconds", type=float, default=460, help="when to stop (default: %(default)s)")
    parser.add_argument("--resume", action="store_true", help="keep results.json, and run what it lacks or has failed")
    args = parser.parse_args()
    # cuBLAS comes from the toolkit, or else from PyTorch's packages.
    extend_path("LD_LIBRARY_PATH", "/usr/local/cuda/lib64", f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib")
    extend_path("PATH", "/usr/local/cuda/bin")
    os.environ["SCONCE_BINARY"] = str(SCONCE)

    results: dict[str, Any] = {"date": time.strftime("%Y-%m-%d"), "toy": args.toy, "doctor": {}, "checks": {}}
    if args.resume:
        results = json.loads(RESULTS.read_text())
    done = {name for name, rows in results["checks"].items() if all(row[1] != verdict(False) for row in rows)}
    whole, left = Step("run", args.seconds), []
    for name, seconds, check in checks(results["doctor"], args.toy):
        if name in done or (name != "doctor" and args.only not in name):
            continue
        if not whole.seconds_left():
            left.append(name)
            continue
        print(f"{args.seconds - whole.seconds_left():3.0f} s  {name}", file=sys.stderr, flush=True)
        found = outcome(check, Step(name, min(seconds, whole.seconds_left())))
        # A check that the deadline has cut short has not failed.
        if not whole.seconds_left() and name != "doctor":
            left.append(name)
            continue
        results["checks"][name] = found
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")

    rows = [Row(*row) for found in results["checks"].values() for row in found]
    if left:
        rows.append(Row("out of time", "skipped", f"{len(left)} checks from {left[0]} on: run again with --resume"))
    width = max(len(row.name) for row in rows)
    for row in rows:
        print(f"{row.name:{width}}  {row.verdict:7}  {row.text[:160]}")
    return int(any(row.verdict == verdict(False) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
