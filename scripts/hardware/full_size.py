"""Whole models with dummy weights, over HTTP, as shares of the ceilings that `sconce doctor` has measured."""

import contextlib
import json
import random
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness import PACK, Row, Server, Step, verdict, write_tokenizer

STREAMS = 32
DELTA_DIM = 128
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 3, "back_off": False})
DRAFTS = ["--speculative-config", MTP]
FP8 = ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


class Experts(NamedTuple):
    total: int
    chosen: int
    inner: int
    # The bits of a weight, with its share of the scales.
    bits: float


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    layers: int
    hidden: int
    # The MLP's width. With experts, it is the sum over all that a token goes through.
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False
    head_dim: int = 128
    # Qwen3.5's key and value heads, in three layers of every four.
    delta_heads: tuple[int, int] | None = None
    # The release whose quantization it has.
    release: str | None = None
    # Keys that it adds to the config.
    more: dict[str, object] = field(default_factory=dict)
    experts: Experts | None = None
    # The traffic's lengths: the long prompt, and each stream's prompt and output.
    tokens: tuple[int, int, int] = (4096, 550, 250)
    # How many requests saturate it in FP8, and the tokens that each takes in and gives out.
    saturation: tuple[int, int] | None = None

    def write(self, folder: Path) -> None:
        config: dict[str, object] = {
            "architectures": [f"{self.family}ForCausalLM"],
            "torch_dtype": "bfloat16",
            "max_position_embeddings": 32768,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
        }
        if self.delta_heads:
            config |= {"linear_num_key_heads": self.delta_heads[0], "linear_num_value_heads": self.delta_heads[1]}
            config |= {"linear_key_head_dim": DELTA_DIM, "linear_value_head_dim": DELTA_DIM}
        if self.release:
            config = json.loads((PACK / "releases" / self.release / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | self.more))
        write_tokenizer(folder)

    @contextlib.contextmanager
    def serve(self, step: Step, length: int, flags: Sequence[str] = ()) -> Iterator[Server]:
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            dummy = ["--load-format", "dummy", "--no-enable-prefix-caching", "--max-model-len", str(length)]
            with step.server([folder, *dummy, "--language-model-only", *flags]) as server:
                yield server

    def prompts(self, count: int, length: int) -> list[list[int]]:
        rng = random.Random(length)
        return [rng.choices(range(self.vocabulary), k=length) for _ in range(count)]

    def attending_layers(self) -> int:
        return self.layers // 4 if self.delta_heads else self.layers

    def state_numbers(self) -> int:
        return (self.layers - self.attending_layers()) * self.delta_heads[1] * DELTA_DIM**2 if self.delta_heads else 0

    def block_weights(self) -> int:
        """The number of weights in all layers together."""
        key_heads, value_heads = self.delta_heads or (0, 0)
        attention = ((3 if self.delta_heads else 2) * self.heads + 2 * self.kv_heads) * self.head_dim
        delta = (2 * key_heads + 3 * value_heads) * DELTA_DIM + 2 * value_heads
        mixers = self.attending_layers() * attention + (self.layers - self.attending_layers()) * delta
        return self.hidden * (mixers + self.layers * 3 * self.inner)

    def idle_expert_bytes(self, streams: int) -> float:
        """The size of the experts that no stream chooses, if each chooses at random."""
        if not self.experts:
            return 0
        total, chosen, inner, bits = self.experts
        return total * (1 - chosen / total) ** streams * self.layers * 3 * self.hidden * inner * bits / 8

    def step_bytes(self, weight_bytes: float, streams: int, tokens: float) -> float:
        """What a decode step has to move: the weights that it uses, the pages, and the states both ways."""
        pages = 4 * self.attending_layers() * self.kv_heads * self.head_dim * tokens
        embedding = 0 if self.tied else 2 * self.vocabulary * self.hidden
        used = weight_bytes - embedding - self.idle_expert_bytes(streams)
        return used + streams * (pages + 8 * self.state_numbers())

    def prefill_flops(self, tokens: int) -> float:
        """The last layer's MLP runs only for the last token, and does not count."""
        attention = self.attending_layers() * tokens * self.heads * self.head_dim
        return 2 * tokens * (self.block_weights() - 3 * self.hidden * self.inner + attention + 3 * self.state_numbers())


HYBRID = Model(
    "Qwen3.5-27B",
    "Qwen3_5",
    64,
    5120,
    17408,
    24,
    4,
    248_320,
    head_dim=256,
    delta_heads=(16, 48),
    tokens=(4096, 550, 100),
)
SEVEN = Model("Qwen2.5-7B", "Qwen2", 28, 3584, 18944, 28, 4, 152_064, saturation=(512, 1000))
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
SPARSE = replace(
    HYBRID,
    name="Qwen3.5-35B-A3B-FP8",
    layers=40,
    hidden=2048,
    inner=9 * 512,
    heads=16,
    kv_heads=2,
    delta_heads=(16, 32),
    release="Qwen3.5-35B-A3B",
    more={"quantization_config": BLOCKS},
    experts=Experts(256, 8, 512, 8),
)
MODELS = [
    SEVEN,
    HYBRID,
    replace(HYBRID, name="Qwen3.8-27B-FP8", release="Qwen3.8-27B-FP8", tokens=(8192, 550, 100)),
    replace(HYBRID, name="Qwen3.8-27B-NVFP4", release="Qwen3.8-27B-NVFP4"),
    Model("Qwen3-0.6B", "Qwen3", 28, 1024, 3072, 16, 8, 151_936, tied=True),
    SPARSE,
    replace(
        SPARSE, name="Qwen3.5-35B-A3B-INT4", more={"quantization_config": GPTQ}, experts=Experts(256, 8, 512, 4.125)
    ),
    replace(SEVEN, name="Qwen2.5-7B-INT4", more={"quantization_config": GPTQ}, saturation=None),
]
TOY = Model("toy", "Qwen3_5", 4, 128, 128, 2, 2, 512, delta_heads=(2, 4), tokens=(128, 8, 6), saturation=(4, 8))


def weight_bytes(server: Server) -> float:
    size, unit = re.findall(r": (\S+) ([MG])iB of weights", server.start_log)[0]
    return float(size) * (1 << 30 if unit == "G" else 1 << 20)


def round_seconds(server: Server, prompt: list[list[int]], output: int) -> float:
    """Times a round of three drafts. The difference of two runs leaves out the prompt and the last, shorter rounds."""

    def run(tokens: int) -> tuple[float, float]:
        before = server.counter("vllm:spec_decode_num_accepted_tokens_total")
        # Random tokens, so that even dummy weights that repeat themselves accept next to no drafts.
        seconds = server.seconds(prompt, tokens, temperature=2)
        return seconds, tokens - (server.counter("vllm:spec_decode_num_accepted_tokens_total") - before)

    few, many = (min(run(tokens) for _ in range(2)) for tokens in (4, output))
    return (many[0] - few[0]) / (many[1] - few[1])


def decode_seconds(server: Server, prompts: list[list[int]], output: int, **settings: Any) -> float:
    """Times one step, without the prompts' own time."""
    first, whole = (min(server.seconds(prompts, count, **settings) for _ in range(2)) for count in (1, output))
    return (whole - first) / (output - 1)


def measure(model: Model, report: dict[str, Any], step: Step) -> Iterator[Row]:
    ceilings = report.get("speed") or {}
    bandwidth, rate = (ceilings.get(key, float("nan")) for key in ("bytes_per_second", "flops_per_second"))
    long, short, output = model.tokens
    with model.serve(step, long + 16) as server:
        first = server.seconds(model.prompts(1, 16), 1)
        loaded, read = map(float, re.findall(r"Loaded in (\S+) s.* at (\S+) s", server.start_log)[0])
        tested = re.findall(r"Self-tested the GPU in (\S+ s)", server.start_log)[0]
        text = f"self-test {tested}, weights in {read:.2f} s, first token {loaded - read + first:.2f} s later"
        yield Row(f"{model.name} start", "", text)
        for choices in re.findall(r"Timed the kernels in (.*)", server.start_log):
            yield Row(f"{model.name} kernels", "", f"timed in {choices}")
        for warning in re.findall(
            r"^WARN.*?\] (.*(?:self-test|no algorithm|Cannot capture).*)", server.start_log, re.MULTILINE
        ):
            yield Row(f"{model.name} fallback", verdict(False), warning)

        for streams, settings in [(1, {}), (STREAMS, SAMPLED)]:
            seconds = decode_seconds(server, model.prompts(streams, short), output, **settings)
            share = model.step_bytes(weight_bytes(server), streams, short + output / 2) / seconds / bandwidth
            text = f"{seconds * 1e3:.2f} ms a step, {streams / seconds:.0f} tokens/s, {share:.0%} of bandwidth"
            yield Row(f"{model.name} decode of {streams}", "", text)

        seconds = statistics.median(server.seconds(model.prompts(1, long), 1) for _ in range(3))
        text = f"{seconds * 1e3:.1f} ms, {model.prefill_flops(long) / seconds / rate:.0%} of the BF16 matmul rate"
        yield Row(f"{model.name} prefill of {long}", "", text)


def workload_seconds(model: Model, step: Step, flags: Sequence[str] = ()) -> dict[str, float]:
    """Starts a server, and times two sizes of decode step and a long prefill."""
    long, short, output = model.tokens
    with model.serve(step, long + 16, flags) as server:
        times = {
            f"decode of {streams}": decode_seconds(server, model.prompts(streams, short), output)
            for streams in (1, STREAMS)
        }
        times[f"prefill of {long}"] = min(server.seconds(model.prompts(1, long), 1) for _ in range(2))
    return times


def invariant(model: Model, step: Step) -> Iterator[Row]:
    step.environment["VLLM_BATCH_INVARIANT"] = "0"
    plain = workload_seconds(model, step)
    step.environment["VLLM_BATCH_INVARIANT"] = "1"
    for work, seconds in workload_seconds(model, step).items():
        yield Row(f"{model.name} batch-invariant {work}", "", f"{seconds / plain[work]:.2f} times the default's time")


def saturate(model: Model, count: int, length: int, step: Step) -> Iterator[Row]:
    with model.serve(step, model.tokens[0] + 16, FP8) as server:
        seconds = server.seconds(model.prompts(count, length), length)
    yield Row(f"{model.name} in FP8, {count} at once", "", f"{count * length / seconds:.0f} output tokens/s")


def draft(model: Model, step: Step) -> Iterator[Row]:
    (long, short, output), prompt = model.tokens, model.prompts(1, model.tokens[1])
    with model.serve(step, long + 16) as server:
        plain = decode_seconds(server, prompt, output)
    with model.serve(step, long + 16, DRAFTS) as server:
        seconds = round_seconds(server, prompt, output)
    yield Row(
        f"{model.name} MTP-3 at {short}", "", f"{seconds * 1e3:.2f} ms a round, {seconds / plain:.2f} plain steps"
    )
