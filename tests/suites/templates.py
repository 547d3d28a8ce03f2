"""Compares sconce's rendering of real chat templates with that of transformers, over fixed and seeded chats.

usage: templates.py BASE_URL FOLDER

FOLDER has one subfolder for each checkpoint. The server needs --trust-request-chat-template and a
tokenizer that loses no text.
"""

import functools
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "name" <b> & é', "enum": ["Zürich", "a'b"]},
        "days": {"type": "integer", "description": "Ahead", "minimum": 1, "default": None},
        "Scale": {"type": "number", "description": "", "minimum": 1e-07, "maximum": 1e22, "default": 2.0},
        "tags": {"type": "array", "description": "Some", "items": {"type": "string"}, "default": []},
        "at": {
            "type": "object",
            "description": "Where",
            "nullable": True,
            "properties": {"x": {"type": "boolean", "description": "Flag"}},
            "required": ["x"],
        },
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "°C\nor °F", "parameters": PARAMETERS}},
    {"function": {"description": "Time", "name": "now", "parameters": {}}, "type": "function"},
]
ARGUMENTS = {
    "days": 7,
    "city": 'Z"ü\\\n',
    "small": 1e-07,
    "large": 1e22,
    "whole": 2.0,
    "on": True,
    "nothing": None,
    "tags": ["a", "it's", 0.5, False],
    "at": {"b": {}, "A": [None]},
}
SETTINGS = [
    {},
    {"tools": TOOLS},
    {"add_generation_prompt": False},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False, "tools_in_user_message": False}},
    {"chat_template_kwargs": {"preserve_thinking": False, "reasoning_effort": "low"}},
    {"tools": TOOLS, "chat_template_kwargs": {"builtin_tools": ["weather", "code_interpreter"]}},
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    return {"id": "call_" + name, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content):
    return say("tool", content, name=name, tool_call_id="call_" + name)


USER = say("user", "  Grüße, 世界 {{ x }}\n")
CHATS = [
    [USER],
    [say("user", "")],
    [say("system", " Be brief. "), USER, say("assistant", "Sure: "), USER],
    [USER, say("assistant", "The answer is ")],
    [USER, say("assistant", "<think>\nHm.\n</think>\n\nYes."), USER, say("assistant", "<think>a</think>b")],
    [USER, say("assistant", "Yes.", reasoning_content=" Hm. "), USER, say("assistant", "No", reasoning_content="So")],
    [USER, say("assistant", "", tool_calls=[call("weather", ARGUMENTS)]), result("weather", '{"t": 7}')],
    [
        say("system", "Use tools."),
        USER,
        say("assistant", "Wait.", tool_calls=[call("now", {}), call("weather", {"city": "Bern"})]),
        result("now", "noon"),
        result("weather", "é 7"),
        say("assistant", "Cold."),
        USER,
    ],
    [USER, say("system", "Late."), USER],
    [say("critic", "Odd role."), USER],
]


Json = dict[str, Any]
Repair = Callable[[list[Json]], list[Json]]
SEEDED_CHATS = 40
TEXTS = [
    "",
    " ",
    "Hi",
    " Grüße\n",
    "<think>\nHm.\n</think>\n\nSo",
    "<tool_response>7</tool_response>",
    '{"a": 1}',
    "a\x1f",
]


def seeded_content(rng: random.Random) -> object:
    parts = [{"type": "text", "text": rng.choice(TEXTS)} for _ in range(rng.randrange(3))]
    return rng.choice([None, parts, *rng.choices(TEXTS, k=3)])


def seeded_chat(rng: random.Random) -> list[Json]:
    """Mostly turns in their usual order, since many templates refuse any other."""
    roles = [rng.choice(["system", "developer"])] * (rng.random() < 0.4)
    for _ in range(rng.randint(1, 3)):
        roles += ["user", *["caller", *["tool"] * rng.randint(1, 2)] * (rng.random() < 0.4), "assistant"]
    roles = roles[: rng.randint(1, len(roles))]
    if rng.random() < 0.3:
        roles.insert(rng.randint(0, len(roles)), rng.choice(["system", "user", "assistant", "tool"]))
    chat = []
    for role in roles:
        content = seeded_content(rng)
        message = result("weather", content) if role == "tool" else say(role, content)
        if role == "caller":
            calls = [call("weather", ARGUMENTS), call("now", {})][: rng.randint(1, 2)]
            message = say("assistant", content, tool_calls=calls)
        if message["role"] == "assistant" and rng.random() < 0.3:
            message["reasoning_content"] = rng.choice(TEXTS)
        chat.append(message)
    return chat


def cases(seed: str) -> Iterator[tuple[list[Json], Json]]:
    rng = random.Random(seed)
    yield from ((chat, settings) for chat in CHATS for settings in SETTINGS)
    yield from ((seeded_chat(rng), rng.choice(SETTINGS)) for _ in range(SEEDED_CHATS))


def templates(folder: Path) -> dict[str, Path]:
    """Each source once, with a file that has it."""
    found = {file.read_text(): file for file in sorted(folder.glob("*/*.jinja"))}
    for file in sorted(folder.glob("*/tokenizer_config*.json")):
        if source := json.loads(file.read_text()).get("chat_template"):
            found.setdefault(source, file)
    return found


def theirs(source: str, messages: list[Json], settings: Json) -> str | None:
    """The rendered chat, or None if the template refuses it."""
    options = {"add_generation_prompt": True, **settings}
    variables = options.pop("chat_template_kwargs")
    # Copied one by one: transformers marks the last message, which may be the same object as an earlier one.
    messages = [dict(message) for message in messages]
    try:
        return render_jinja_template([messages], chat_template=source, **options, **variables)[0][0]
    except (TemplateError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError):
        return None


def probed(source: str, messages: list[Json]) -> str | None:
    return theirs(source, messages, {"chat_template_kwargs": {"bos_token": "", "eos_token": ""}})


@functools.cache
def takes_lists(source: str, instructs: bool) -> bool:
    """Whether the template shows a part's text, and does not print the list."""
    parts = [{"type": "text", "text": "\x01probe"}]
    if instructs and "\\x01" in (probed(source, [say("system", parts), USER]) or ""):
        return False
    return "\x01probe" in (probed(source, [say("user", parts)]) or "")


def as_served(source: str, message: Json) -> Json:
    """What an OpenAI server makes of a message before the template sees it: null is empty, and parts are joined for
    a template that takes none, and in a tool's result. sconce passes a lone part as a string."""
    message, content = dict(message), message["content"] or ""
    is_listed = message["role"] != "tool" and takes_lists(source, message["role"] in ("system", "developer"))
    if isinstance(content, list) and (len(content) == 1 or not is_listed):
        content = "\n".join(part["text"] for part in content)
    if message["role"] == "developer" and not any(word in source for word in ("'developer'", '"developer"')):
        message["role"] = "system"
    if "reasoning_content" in message:
        message["reasoning"] = message["thinking"] = message["reasoning_content"]
    return message | {"content": content}


def with_instructions_gathered(messages: list[Json]) -> list[Json]:
    instructs = [message["role"] in ("system", "developer") for message in messages]
    leading = [*instructs, False].index(False)
    texts = [as_served("", message)["content"] for message in messages[:leading]]
    rest = [message | {"role": "user"} if late else message for message, late in zip(messages, instructs, strict=True)]
    return (
        [messages[0] | {"content": "\n\n".join(texts)}, *rest[leading:]]
        if leading > 1
        else messages[:leading] + rest[leading:]
    )


def with_a_user_first(messages: list[Json]) -> list[Json]:
    first = [*(message["role"] in ("system", "developer") for message in messages), False].index(False)
    has_user = first < len(messages) and messages[first]["role"] == "user"
    return messages if has_user else [*messages[:first], say("user", "Go ahead."), *messages[first:]]


def with_single_calls(messages: list[Json]) -> list[Json]:
    chat, rest = [], list(messages)
    while rest:
        message = rest.pop(0)
        calls = message.get("tool_calls", [])
        chat.append(message | {"tool_calls": calls[:1]} if calls else message)
        for later in calls[1:]:
            chat += [rest.pop(0)] if rest and rest[0]["role"] == "tool" else []
            chat.append(say("assistant", "", tool_calls=[later]))
    return chat


def as_parts(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def with_roles_alternating(messages: list[Json]) -> list[Json]:
    chat: list[Json] = []
    for message in messages:
        if not chat or chat[-1]["role"] != message["role"] or message["role"] == "tool" or "tool_calls" in chat[-1]:
            chat.append(message)
            continue
        last = chat.pop()
        chat.append(last | message | {"content": as_parts(last["content"]) + as_parts(message["content"])})
        if "reasoning_content" in chat[-1]:
            chat[-1]["reasoning_content"] = last.get("reasoning_content", "") + message.get("reasoning_content", "")
    return chat


def with_text_in_reasoning(messages: list[Json]) -> list[Json]:
    def moved(message: Json) -> Json:
        text = as_served("", message)["content"]
        if text and "tool_calls" in message and "reasoning_content" in message:
            return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n{text}"}
        return message

    return [moved(message) for message in messages]


@functools.cache
def standing_repairs(source: str) -> list[Repair]:
    """For what the template would leave out without a word."""
    one, two = ([USER, say("assistant", "", tool_calls=[call("now", {})] * n), result("now", ".")] for n in (1, 2))
    probes = [([USER], [USER, say("system", "Late.")], with_instructions_gathered), (one, two, with_single_calls)]
    return [repair for less, more, repair in probes if (text := probed(source, more)) and text == probed(source, less)]


def expected(source: str, messages: list[Json], settings: Json) -> str | None:
    """What transformers renders of the chat, after as many of sconce's documented repairs as the template needs."""
    for repair in standing_repairs(source):
        messages = repair(messages)
    for repair in (
        list,
        with_instructions_gathered,
        with_a_user_first,
        with_single_calls,
        with_roles_alternating,
        with_text_in_reasoning,
    ):
        messages = repair(messages)
        if (text := theirs(source, [as_served(source, message) for message in messages], settings)) is not None:
            return text
    return None


def ours(server: httpx.Client, source: str, messages: list[Json], settings: Json) -> str | None:
    reply = server.post("/tokenize", json={"messages": messages, "chat_template": source, **settings})
    if reply.status_code == 400:
        return None
    return server.post("/detokenize", json={"tokens": reply.json()["tokens"]}).json()["prompt"]


def main() -> int:
    server = httpx.Client(base_url=sys.argv[1], trust_env=False)
    rendered = refused = failed = 0
    for source, file in templates(Path(sys.argv[2])).items():
        for messages, own in cases(file.parent.name):
            variables = {"bos_token": "<s>", "eos_token": "</s>", **own.get("chat_template_kwargs", {})}
            settings = {**own, "chat_template_kwargs": variables}
            wanted, got = expected(source, messages, settings), ours(server, source, messages, settings)
            if wanted != got:
                failed += 1
                print(f"FAIL {file}, settings {SETTINGS.index(own)}, chat {json.dumps(messages)}")
                print(f"  transformers {wanted!r}\n  sconce       {got!r}")
            elif wanted is None:
                refused += 1
            else:
                rendered += 1
    print(f"templates: {rendered} rendered alike, {refused} refused by both, {failed} differ")
    return 1 if failed or not rendered else 0


if __name__ == "__main__":
    sys.exit(main())
