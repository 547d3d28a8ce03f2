#!/usr/bin/env python3
"""Runs the real coding agents against sconce on loopback, under Qwen3.8's template and with scripted replies.

usage: run.py [NAME...]

Each agent reads a file, edits it, and calls an MCP tool for 20 turns in all, over several prompts of the user. Then it
reads long pages until it has to compact its history. It needs cargo, node, npm, git and huggingface_hub. The agents
are installed under ~/.cache/sconce-agents, where each run also leaves its prompts.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import clients
from clients import AFTER, BEFORE, FILE, HERE, Call, Client, Setup
from huggingface_hub import hf_hub_download

ROOT = HERE.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "sconce-agents"
CONTEXT, TURNS, LEAST_REUSE, MOST_PROMPTS = 65536, 20, 0.95, 8
SUMMARY, DONE = "So far the sky was painted and the wiki was read.", "All of it is done."

# The agent, the served name, and the context length that the agent is told. Too long a one makes it run into
# the server's error. Codex cannot recover from that, but meets the error when a turn's pages overfill its history.
RUNS: dict[str, tuple[Callable[[Setup], Client], str, int]] = {
    "claude": (clients.claude, "qwen", CONTEXT),
    "claude-overflow": (clients.claude, "qwen", 4 * CONTEXT),
    "codex": (clients.codex, "qwen", CONTEXT),
    "codex-overflow": (clients.codex, "gpt-5.5", CONTEXT),
    "opencode": (clients.opencode, "qwen", CONTEXT),
    "opencode-overflow": (clients.opencode, "qwen", 4 * CONTEXT),
    **{
        f"ai-{provider}": (partial(clients.ai_sdk, provider=provider), "qwen", CONTEXT)
        for provider in ["chat", "responses", "messages"]
    },
}


def written(call: Call) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in call[1].items())
    return f"<tool_call>\n<function={call[0]}>\n{parameters}</function>\n</tool_call>"


def task(client: Client, project: Path, pages_at_once: int) -> Generator[str, str, None]:
    """Yields each answer, and is sent the prompt that follows it."""
    assert BEFORE in (yield "I will read it.\n\n" + written(client.read)), "the file was not read"
    prompt = yield written(client.edit)
    assert AFTER in (project / FILE).read_text(), "the file was not edited"
    if client.search:
        prompt = yield written(client.search)
    assert f'"name":"{client.wiki}"' in prompt.replace('": "', '":"'), "the wiki's tool is not defined"
    for turn in range(TURNS):
        if turn % 6 == 5:
            yield "That is a part of it."
        else:
            prompt = yield written((client.wiki, {"title": f"Short {turn}", "lines": 3}))
            assert f"Line 0 of the page Short {turn} " in prompt, "the wiki was not called"
    for turn in range(60 if client.compacts else 0):
        pages = [(client.wiki, {"title": f"Long {turn}.{page}", "lines": 180}) for page in range(pages_at_once)]
        if SUMMARY in (yield "\n".join(map(written, pages))):
            break
    else:
        assert not client.compacts, "the history was never compacted"
    while True:
        yield DONE


@dataclass
class Model:
    """Answers the prompts that the server prints."""

    answers: Generator[str, str, None]
    log: Path
    reuse: list[float] = field(default_factory=list)
    previous_tokens: int = 0
    prompts: int = 0
    summaries: int = 0
    failure: AssertionError | None = None

    def answer(self, prompt: str, tokens: int, cached: int) -> str:
        self.prompts += 1
        with self.log.open("a") as log:
            print(json.dumps({"tokens": tokens, "cached": cached, "prompt": prompt}), file=log)
        question = prompt.rpartition("<|im_start|>user")[2].rpartition("</tool_response>")[2]
        if self.previous_tokens and "summary" in question.lower() and SUMMARY not in question:
            self.summaries += 1
            return f"<summary>{SUMMARY}</summary>"
        if "<tools>" not in prompt or self.failure:
            return "A title"
        if self.previous_tokens and not self.summaries:
            self.reuse.append(min(1, cached / self.previous_tokens))
        try:
            return self.answers.send(prompt) if self.previous_tokens else next(self.answers)
        except AssertionError as failure:
            self.failure = failure
            return DONE
        finally:
            self.previous_tokens = tokens

    def serve(self, server: "subprocess.Popen[str]") -> None:
        assert server.stdin and server.stdout
        for request in map(json.loads, server.stdout):
            reasoning = "I should think about the next step.\n</think>\n\n" * request["prompt"].endswith("<think>\n")
            print(json.dumps(reasoning + self.answer(**request)), file=server.stdin, flush=True)


def converse(client: Client, setup: Setup, model: Model, server: "subprocess.Popen[str]") -> None:
    """The agent sees none of this process's settings and keys."""
    path = f"{CACHE}/node_modules/.bin:{os.environ['PATH']}"
    environment = {"HOME": str(setup.home), "PATH": path, **client.environment}
    output = ""
    for turn in range(MOST_PROMPTS):
        command = [*client.later, "Go on."] if turn else [*client.first, "Paint the sky, and read the wiki."]
        ended = subprocess.run(
            command,
            cwd=setup.project,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        output = f"{ended.stdout[-2000:]}\n{ended.stderr[-2000:]}"
        assert server.poll() is None, "the server has stopped"
        assert not model.failure, f"{model.failure}\n{output}"
        if DONE in ended.stdout:
            return
        if ended.returncode:
            print(f"  prompt {turn + 1} ended with: {output.strip().splitlines()[-1][:200]}")
    raise AssertionError(f"the task was not finished\n{output}")


def requests_to_generate(address: str) -> int:
    with urllib.request.urlopen(f"http://{address}/metrics") as metrics:
        series = r'^http_requests_total\{handler="/v1/(?:chat/completions|responses|messages)".* (\d+)$'
        return sum(map(int, re.findall(series, metrics.read().decode(), re.MULTILINE)))


def run(name: str, program: str, tokenizer: Path) -> None:
    make_client, served_name, told = RUNS[name]
    command = [program, str(tokenizer), str(ROOT / "tests/templates/Qwen3.8-27B.jinja"), str(CONTEXT), served_name]
    log = CACHE / f"{name}.jsonl"
    log.unlink(missing_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=CACHE, prefix=name) as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            assert server.stdout
            address = json.loads(server.stdout.readline())
            setup = Setup(Path(folder, "home"), Path(folder, "project"), CACHE, address, served_name, told)
            setup.home.mkdir()
            subprocess.run(["git", "init", "-q", setup.project], check=True)
            (setup.project / FILE).write_text(BEFORE + "\n")
            client = make_client(setup)
            model = Model(task(client, setup.project, 6 if name == "codex-overflow" else 1), log)
            threading.Thread(target=model.serve, args=[server], daemon=True).start()
            converse(client, setup, model, server)
            refused = requests_to_generate(address) - model.prompts
        finally:
            server.kill()
    least = min(model.reuse)
    print(
        f"{name}: {len(model.reuse) + 1} turns, least reuse {least:.1%}, {refused} refused, {model.summaries} compacted"
    )
    assert refused or "overflow" not in name, "the context never overflowed"
    assert least >= LEAST_REUSE, [f"{share:.1%}" for share in model.reuse]


def tokenizer_with_tags() -> Path:
    """SmolLM2's, with the tokens that Qwen has for reasoning and calls."""
    tokenizer = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).read_text())
    tags = [f"<{slash}{tag}>" for tag in ["think", "tool_call", "tool_response"] for slash in ["", "/"]]
    for index, tag in enumerate(tags, len(tokenizer["model"]["vocab"])):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": index, "content": tag, "special": False})
    path = CACHE / "tokenizer.json"
    path.write_text(json.dumps(tokenizer))
    return path


def main() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "package.json", CACHE)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--loglevel=error"], cwd=CACHE, check=True)
    build = ["cargo", "build", "--locked", "--example", "scripted_model", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT, text=True).splitlines())
    (program,) = [message["executable"] for message in messages if message.get("executable")]
    tokenizer = tokenizer_with_tags()
    for name in sys.argv[1:] or RUNS:
        run(name, program, tokenizer)


if __name__ == "__main__":
    main()
