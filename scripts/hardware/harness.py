"""Programs and servers that run against a deadline, with their output in a log."""

import contextlib
import json
import os
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

PACK = Path(__file__).resolve().parent
SCONCE = PACK / "sconce"


class SkippedError(Exception):
    """The machine lacks what a check needs, such as the memory for a model."""


class Row(NamedTuple):
    name: str
    verdict: str
    text: str


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAIL"


def last_line(text: str, phrase: str = "") -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return next((line for line in reversed(lines) if phrase in line), lines[-1] if lines else "")


def write_tokenizer(folder: Path) -> None:
    """Prompts are token ids, so one token with a text is enough."""
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, "decoder": decoder}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Step:
    def __init__(self, name: str, seconds: float) -> None:
        self.name = name
        self.deadline = time.monotonic() + seconds
        # Added to the environment of the programs that it starts.
        self.environment: dict[str, str] = {}

    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    @contextlib.contextmanager
    def process(self, command: Sequence[str | Path], suffix: str) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
        if not self.seconds_left():
            raise TimeoutError("no time was left")
        log = PACK / "logs" / f"{self.name.replace(' ', '-')}{suffix}"
        log.parent.mkdir(exist_ok=True)
        # `timeout` also ends what the program has started, such as a test's servers.
        limited = ["timeout", "--kill-after=2", f"{self.seconds_left():.3f}", *command]
        environment = os.environ | self.environment
        with log.open("wb") as out, subprocess.Popen(limited, stdout=out, stderr=out, env=environment) as process:
            try:
                yield process, log
            finally:
                process.terminate()

    def run(self, command: Sequence[str | Path]) -> tuple[bool, str]:
        """Returns whether it succeeded, and its output."""
        with self.process(command, ".log") as (process, log):
            passed = process.wait() == 0
        return passed, log.read_text(errors="replace") + ("" if self.seconds_left() else "\nout of time")

    @contextlib.contextmanager
    def server(self, arguments: Sequence[str | Path]) -> Iterator["Server"]:
        command = [SCONCE, "serve", *arguments, "--device", "cuda", "--host", "127.0.0.1", "--port", "0"]
        with self.process([str(word) for word in command], ".server.log") as (process, log):
            while not (found := re.search(r"Listening on (http://\S+)\n", text := log.read_text(errors="replace"))):
                if process.poll() is not None:
                    reason = last_line(log.read_text(errors="replace"))
                    too_large = "the weights take" in reason or "of KV cache, but there is" in reason
                    raise (SkippedError if too_large else RuntimeError)(reason)
                time.sleep(0.01)
            yield Server(found[1], text, self)


@dataclass
class Server:
    url: str
    start_log: str
    step: Step

    def open(self, request: urllib.request.Request) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(request, timeout=self.step.seconds_left() + 1)

    def counter(self, name: str) -> float:
        with self.open(urllib.request.Request(f"{self.url}/metrics")) as response:
            return float(re.findall(rf"^{name}{{.*}} (\S+)$", response.read().decode(), re.MULTILINE)[0])

    def complete(self, prompts: list[list[int]], tokens: int, **settings: Any) -> Any:
        """The reply with exactly these many tokens after each prompt."""
        body = {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True, "temperature": 0} | settings
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with self.open(request) as response:
            reply = json.load(response)
        if reply["usage"]["completion_tokens"] != tokens * len(prompts):
            raise RuntimeError(f"the reply has {reply['usage']}")
        return reply

    def seconds(self, prompts: list[list[int]], tokens: int, **settings: Any) -> float:
        began = time.perf_counter()
        self.complete(prompts, tokens, **settings)
        return time.perf_counter() - began
