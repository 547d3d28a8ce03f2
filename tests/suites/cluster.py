"""usage: cluster.py SCONCE_BINARY MODEL

The set-ups of configs/ with the real programs, on loopback: two replicas behind vllm-router, and the dashboard's
queries in Prometheus. Both programs must be on PATH.
"""

import contextlib
import json
import math
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

SCONCE, MODEL = sys.argv[1:]
CONFIGS = Path(__file__).parents[2] / "configs"
TOPICS = ["1 The tides of the North Sea", "2 Baking rye bread", "3 A history of chess", "4 Why cats purr"]
http = httpx.Client(trust_env=False, timeout=120)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def wait_for(what: str, holds: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if holds():
                return
        time.sleep(0.2)
    raise TimeoutError(what)


def launch(*command: str | Path) -> subprocess.Popen[bytes]:
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process


def served(url: str) -> float:
    lines = http.get(url + "/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_params_n_count"))


def take_turn(url: str, chat: list[dict[str, str]], stream: bool) -> None:
    chat.append({"role": "user", "content": "Go on, go on, go on."})
    body = {"model": MODEL, "messages": chat, "max_tokens": 8, "ignore_eos": True, "temperature": 0, "stream": stream}
    # A reply of one token repeats itself, and so is sure to have drafts.
    reply = http.post(url + "/v1/chat/completions", json=body | {"allowed_token_ids": [100]})
    assert reply.status_code == 200 and "length" in reply.text, reply.text
    chat.append({"role": "assistant", "content": "So it goes."})


def check_router(router: str) -> None:
    chats = [[{"role": "user", "content": f"{topic}. " * 12}] for topic in TOPICS]
    homes: list[set[int]] = [set() for _ in chats]

    def go_on(index: int, stream: bool) -> None:
        before = served(urls[0])
        take_turn(router, chats[index], stream)
        homes[index].add(int(served(urls[0]) == before))

    # A new conversation goes to the replica with less load, and to a fixed one if they have the same.
    go_on(0, stream=False)
    go_on(1, stream=False)
    endless = {"model": MODEL, "prompt": "Z", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with http.stream("POST", router + "/v1/completions", json=endless):
        go_on(2, stream=False)
        go_on(3, stream=False)
    wait_for("the abort", lambda: served(urls[0]) + served(urls[1]) == 5)
    for turn in range(3):
        for index in range(len(chats)):
            go_on(index, stream=turn % 2 == 0)
    assert all(len(home) == 1 for home in homes) and set.union(*homes) == {0, 1}, homes

    replicas[0].kill()
    replicas[0].wait()
    for turn in range(3):
        for chat in chats:
            take_turn(router, chat, stream=turn % 2 == 1)
    print(f"PASS router: the conversations kept to {homes}, and none was lost with replica 0")


def check_dashboard(prometheus: str) -> None:
    panels = json.loads((CONFIGS / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    def has_numbers(query: str) -> bool:
        query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
        reply = http.get(prometheus + "/api/v1/query", params={"query": query}).raise_for_status().json()
        return any(math.isfinite(float(series["value"][1])) for series in reply["data"]["result"])

    for query in queries:
        chat = [{"role": "user", "content": "Repeat this. " + "one two three " * 9}]
        wait_for(query, lambda q=query, chat=chat: has_numbers(q) or take_turn(urls[1], chat[:], stream=False))
    print(f"PASS dashboard: {len(queries)} queries give numbers")


with contextlib.ExitStack() as stack:
    ports = [free_port() for _ in range(5)]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    drafts = '--speculative-config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1, "back_off": false}'
    replicas = [launch(SCONCE, "serve", MODEL, drafts, "--host", "127.0.0.1", "--port", port) for port in ports[:2]]
    for url in urls[:2]:
        wait_for("a replica", lambda url=url: http.get(url + "/health").is_success)

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    scrape = (CONFIGS / "prometheus.yaml").read_text().replace(":8000", f":{ports[1]}").replace("5s", "1s")
    (folder / "scrape.yaml").write_text(scrape)
    storage = [f"--config.file={folder}/scrape.yaml", f"--storage.tsdb.path={folder}/data"]
    launch("prometheus", *storage, f"--web.listen-address=127.0.0.1:{ports[4]}")
    launch(CONFIGS / "router.sh", *urls[:2], "--host", "127.0.0.1", "--port", ports[2], "--prometheus-port", ports[3])
    wait_for("the router", lambda: http.get(urls[2] + "/v1/models").is_success)
    check_router(urls[2])
    check_dashboard(urls[4])
