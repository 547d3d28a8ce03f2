"""Where a step's time goes on the card, kernel by kernel, from the trace of timeline.cpp."""

import shutil
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness import PACK, Row, SkippedError, Step, last_line

# PyTorch's packages and the toolkit each have CUPTI.
HOMES = [
    Path(sysconfig.get_path("purelib"), "nvidia/cu13"),
    Path("/usr/local/cuda"),
    Path("/usr/local/cuda/extras/CUPTI"),
]
TRACE = PACK / "logs/timeline.tsv"
# Several of the tracer's flushes.
SETTLING_SECONDS = 0.4
LEAST_SHARE = 0.005
PREFILL = ("attn_prefill", "attn_wgmma")


class Event(NamedTuple):
    start: int
    end: int
    blocks: int
    name: str


def attach(step: Step) -> None:
    """Has the driver load the tracer into the step's servers."""
    tracer = PACK / "timeline.so"
    if not tracer.exists():
        cupti = next((library for home in HOMES for library in home.glob("lib*/libcupti.so.13")), None)
        if not cupti or not shutil.which("g++"):
            raise SkippedError("the tracer needs g++ and CUPTI")
        folders = [f"-I{home}/include" for home in (cupti.parent.parent, *HOMES)] + [f"-Wl,-rpath,{cupti.parent}"]
        built, output = step.run(
            ["g++", "-O2", "-shared", "-fPIC", PACK / "timeline.cpp", cupti, *folders, "-o", tracer]
        )
        if not built:
            raise RuntimeError(last_line(output, "error"))
    step.environment |= {"CUDA_INJECTION64_PATH": str(tracer), "SCONCE_TIMELINE": str(TRACE)}


def record(work: Callable[[], object]) -> list[Event]:
    time.sleep(SETTLING_SECONDS)
    TRACE.write_text("")
    work()
    time.sleep(SETTLING_SECONDS)
    lines = (line.split("\t") for line in TRACE.read_text().splitlines())
    if not (events := sorted(Event(int(start), int(end), int(blocks), name) for start, end, blocks, name in lines)):
        raise SkippedError("CUPTI has traced nothing on this device")
    return events


def steady(events: list[Event], samplings: int) -> list[Event]:
    """The events of these many samplings, soon after the last prefill, while every stream still runs.

    >>> names = ["attn_prefill_64", "sample"] + ["gemm", "sample"] * 5
    >>> [event.start for event in steady([Event(at, at + 1, 1, name) for at, name in enumerate(names)], 2)]
    [6, 7, 8, 9]
    """
    last_prefill = max((index for index, event in enumerate(events) if event.name.startswith(PREFILL)), default=0)
    ends = [index + 1 for index, event in enumerate(events) if event.name == "sample" and index > last_prefill]
    return events[ends[2] : ends[2 + samplings]]


def summary(title: str, events: list[Event], steps: int) -> Iterator[Row]:
    """Time that no kernel or copy covers is idle. Kernels overlap, so each counts from the end of the one before.

    >>> events = [Event(0, 4000, 8, "gemm"), Event(3000, 5000, 1, "norm"), Event(6000, 10000, 8, "gemm")]
    >>> for row in summary("step", events, 2):
    ...     print(row.name, "|", row.text)
    step | 5 us, 1.5 launches, 10% idle
    step: gemm | 80.0%, 1.0 x 4.0 us, 8 blocks
    step: norm | 10.0%, 0.5 x 1.0 us, 1 blocks
    """
    reached, idle, kernels = events[0].start, 0, defaultdict(list)
    for start, end, blocks, name in events:
        kernels[name[:48], blocks].append(max(0, end - max(start, reached)))
        idle, reached = idle + max(0, start - reached), max(reached, end)
    span = reached - events[0].start
    yield Row(title, "", f"{span / steps / 1e3:.0f} us, {len(events) / steps:.1f} launches, {idle / span:.0%} idle")
    for (name, blocks), times in sorted(kernels.items(), key=lambda kernel: -sum(kernel[1])):
        if (share := sum(times) / span) >= LEAST_SHARE:
            each = f"{len(times) / steps:.1f} x {sum(times) / len(times) / 1e3:.1f} us"
            yield Row(f"{title}: {name}", "", f"{share:.1%}, {each}, {blocks} blocks")
