"""Kinds of traffic on full-size models, long contexts among them: timed, or traced, which slows a step."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import timeline
from full_size import DRAFTS, FP8, MODELS, SAMPLED, TOY, Model
from harness import Row, Step

# How many samplings a timeline sums up.
SAMPLINGS = 12
TIMED_TOKENS = 100


class Scene(NamedTuple):
    streams: int
    context: int
    # The sampling settings of a decode scene. With None, it is a prefill.
    settings: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return f"prefill of {self.context}" if self.settings is None else f"decode of {self.streams} at {self.context}"


class Play(NamedTuple):
    name: str
    model: Model
    flags: list[str]
    scenes: list[Scene]

    @property
    def length(self) -> int:
        return max(scene.context for scene in self.scenes) + 2 * TIMED_TOKENS


SEVEN, _, BLOCKS, NVFP4, SMALL, SPARSE, _, INT4 = MODELS
ONE, MANY, LONG = Scene(1, 550, {}), Scene(32, 550, SAMPLED), Scene(1, 30000, {})
# Random tokens, so that dummy weights accept next to no drafts.
HOT = {"temperature": 2}
PLAYS = [
    Play(SEVEN.name, SEVEN, [], [ONE, MANY, Scene(1, 4096), LONG, Scene(1, 30000)]),
    Play(BLOCKS.name, BLOCKS, [], [ONE, MANY, Scene(1, 8192), LONG]),
    Play(f"{BLOCKS.name} MTP-3", BLOCKS, DRAFTS, [Scene(1, 550, HOT), Scene(16, 550, HOT)]),
    Play(SPARSE.name, SPARSE, [], [ONE, MANY, Scene(1, 4096)]),
    Play(INT4.name, INT4, [], [ONE, Scene(16, 550, {}), Scene(1, 4096)]),
    Play(NVFP4.name, NVFP4, [], [ONE, Scene(1, 4096)]),
    Play(f"{SEVEN.name} in FP8", SEVEN, FP8, [ONE, Scene(256, 1000, {}), Scene(1, 4096)]),
    Play(SMALL.name, SMALL, [], [ONE, MANY]),
]
TOY_PLAYS = [Play(TOY.name, TOY, ["--max-num-seqs", "2"], [Scene(1, 8, {}), Scene(1, 64)])]


def measure(play: Play, step: Step) -> Iterator[Row]:
    with play.model.serve(step, play.length, play.flags) as server:
        for scene in play.scenes:
            prompts = play.model.prompts(scene.streams, scene.context)
            first = min(server.seconds(prompts, 1) for _ in range(2))
            text = f"first tokens in {first * 1e3:.1f} ms"
            if scene.settings is not None:
                # After the shorter of these the last prompt has joined the batch.
                few, many = (server.seconds(prompts, turns * TIMED_TOKENS, **scene.settings) for turns in (1, 2))
                each = (many - few) / TIMED_TOKENS
                text = f"{each * 1e3:.2f} ms a token, {text}"
            yield Row(f"{play.name} {scene.name}", "", text)


def trace(play: Play, step: Step) -> Iterator[Row]:
    timeline.attach(step)
    with play.model.serve(step, play.length, play.flags) as server:
        for scene in play.scenes:
            prompts, title = play.model.prompts(scene.streams, scene.context), f"{play.name} {scene.name}"
            if scene.settings is None:
                server.complete(prompts, 1)
                yield from timeline.summary(title, timeline.record(functools.partial(server.complete, prompts, 1)), 1)
            else:
                events = timeline.record(functools.partial(server.complete, prompts, TIMED_TOKENS, **scene.settings))
                yield from timeline.summary(f"{title}, a sampling", timeline.steady(events, SAMPLINGS), SAMPLINGS)
