"""usage: events.py SCONCE_BINARY MODEL

Follows the KV cache events of two replicas through a soak, as a router does, and checks that they tell exactly what
each replica has cached. One replica's subscriber goes away for a while, and asks for a replay.
"""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from os import environ
from socket import create_server

import httpx
import msgspec
import zmq

SCONCE, MODEL = sys.argv[1:]
TOPIC, PAGE, PATIENCE_MS = b"kv@pod", 16, 120_000
Hash = int | bytes


class BlockStored(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[list[str] | None] | None = None


class BlockRemoved(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    block_hashes: list[Hash]
    medium: str


class AllBlocksCleared(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int


class Follower:
    def __init__(self, rank: int, source: dict[str, str]) -> None:
        self.rank, self.source, self.expected = rank, source, 0
        self.cached: dict[str, set[Hash]] = {"GPU": set(), "CPU": set()}
        self.hashes: dict[tuple[object, ...], Hash] = {}
        self.replayed = self.live = 0
        self.subscribe()

    def subscribe(self) -> None:
        self.socket = context.socket(zmq.SUB)
        self.socket.subscribe(TOPIC)
        self.socket.connect(self.source["endpoint"])

    def apply(self, number: bytes, payload: bytes) -> None:
        assert int.from_bytes(number, "big") == self.expected
        self.expected += 1
        batch = msgspec.msgpack.decode(payload, type=Batch)
        assert batch.data_parallel_rank == self.rank and batch.events
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self.cached = {"GPU": set(), "CPU": set()}
            elif isinstance(event, BlockRemoved):
                assert self.cached[event.medium].issuperset(event.block_hashes)
                self.cached[event.medium].difference_update(event.block_hashes)
            else:
                assert self.cached[event.medium].isdisjoint(event.block_hashes) and event.block_size == PAGE
                self.cached[event.medium].update(event.block_hashes)
                parents = [event.parent_block_hash, *event.block_hashes]
                for page in range(len(event.token_ids) // PAGE):
                    keys = event.extra_keys and event.extra_keys[page] or []
                    self.hashes[parents[page], *keys, *event.token_ids[page * PAGE :][:PAGE]] = parents[page + 1]

    def replay(self) -> None:
        with context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo = PATIENCE_MS
            socket.connect(self.source["replay_endpoint"])
            socket.send_multipart([b"", self.expected.to_bytes(8, "big")])
            while (frames := socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                assert frames[:2] == [b"", TOPIC]
                self.apply(*frames[2:])
                self.replayed += 1

    def catch_up(self) -> None:
        while self.socket.poll(30):
            topic, number, payload = self.socket.recv_multipart()
            assert topic == TOPIC
            if int.from_bytes(number, "big") > self.expected:
                self.replay()
            elif int.from_bytes(number, "big") == self.expected:
                self.apply(number, payload)
                self.live += 1
        self.replay()

    def cached_tokens(self, prompt: list[int], salt: str | None) -> int:
        parent, keys, pages = None, [salt] if salt else [], (len(prompt) - 1) // PAGE
        for page in range(pages):
            parent, keys = self.hashes.get((parent, *keys, *prompt[page * PAGE :][:PAGE])), []
            if not any(parent in tier for tier in self.cached.values()):
                return page * PAGE
        return pages * PAGE


def complete(prompt: list[int], salt: str | None, rank: int, tokens: int) -> int:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "cache_salt": salt}
    reply = http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": str(rank)})
    return int((reply.raise_for_status().json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0))


def gauge(name: str, rank: int) -> float:
    lines = http.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(name) and f'engine="{rank}"' in line)


def check(followers: list[Follower]) -> None:
    rng = random.Random(1)
    stems = [[rng.randrange(200) for _ in range(200)] for _ in range(12)]
    prompts = [
        (rng.choice(stems)[: rng.randrange(17, 200)] + [index], rng.choice([None, "pepper"])) for index in range(60)
    ]

    def soak() -> None:
        jobs = [(*rng.choice(prompts), rng.randrange(2), rng.randrange(1, 40)) for _ in range(60)]
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda job: complete(*job), jobs))

    soak()
    assert http.post("/reset_prefix_cache?reset_running_requests=true").json()["success"]
    followers[1].socket.close()
    soak()
    followers[1].subscribe()
    soak()
    for rank, follower in enumerate(followers):
        found = []
        for prompt, salt in prompts:
            follower.catch_up()
            found.append(follower.cached_tokens(prompt, salt))
            assert complete(prompt, salt, rank, 1) == found[-1]
        follower.catch_up()
        assert len(follower.cached["GPU"]) in range(30, 41) and len(follower.cached["CPU"]) > 40
        assert gauge("vllm:kv_offload_cpu_cache_usage_perc", rank) * host_blocks == len(follower.cached["CPU"])
        assert 0 in found and max(found) > 100 and follower.live > 50
    assert followers[1].replayed > 20
    print("batches heard and replayed:", [(follower.live, follower.replayed) for follower in followers])


def check_connecting(port: int) -> None:
    """As with llm-d, the subscriber binds. It starts after the server, and then restarts."""
    for _ in range(2):
        with zmq.Context() as own, own.socket(zmq.SUB) as socket:
            socket.subscribe(b"")
            socket.bind(f"tcp://127.0.0.1:{port}")
            deadline = time.monotonic() + PATIENCE_MS / 1000
            while not socket.poll(100):
                assert time.monotonic() < deadline
                complete(random.choices(range(200), k=40), None, 0, 1)
            assert msgspec.msgpack.decode(socket.recv_multipart()[2], type=Batch).events


@contextlib.contextmanager
def serving(events: dict[str, object], integer_hashes: str) -> Iterator[int]:
    """Gives the blocks of the second tier."""
    command = [SCONCE, "serve", MODEL, "--device", "cpu", "--uds", f"{folder}/http", "-dp", "2", "--dtype", "float32"]
    command += ["--kv-events-config", json.dumps(events | {"enable_kv_cache_events": True, "topic": TOPIC.decode()})]
    command += ["--max-model-len", "256", "--num-gpu-blocks-override", "40", "--kv-offloading-size", str(2**-8)]
    command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    variables = environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": integer_hashes}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = iter(server.stdout or [])
            offloading = next(line for line in lines if "Offloading" in line)
            next(line for line in lines if "startup complete" in line)
            yield int(offloading.split(" blocks")[0].split()[-1])
        finally:
            server.terminate()


with tempfile.TemporaryDirectory() as folder, zmq.Context() as context:
    http = httpx.Client(transport=httpx.HTTPTransport(uds=f"{folder}/http"), base_url="http://test", timeout=120)
    for integers in "10":
        with serving(
            {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}, integers
        ) as host_blocks:
            followers = [Follower(int(rank), source) for rank, source in http.get("/kv_event_sources").json().items()]
            check(followers)
            assert {type(block) for block in followers[0].cached["GPU"]} == {int if integers == "1" else bytes}
    # The second replica connects to the next port, so that has to be this test's too.
    for port in range(20_000, 30_000, 2):
        with contextlib.suppress(OSError), create_server(("127.0.0.1", port)), create_server(("127.0.0.1", port + 1)):
            break
    with create_server(("127.0.0.1", port + 1)), serving({"endpoint": f"tcp://127.0.0.1:{port}"}, "1"):
        check_connecting(port)
    context.destroy(0)
