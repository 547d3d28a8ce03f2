"""usage: sdk_fields.py URL

Goes through the request types of OpenAI's and Anthropic's SDKs, field by field and kind by kind. Each must change what
the server renders, or be refused by name, or stand in the table of docs/dialects.md that lists those without effect.
The server needs a model that sees, reasons and calls tools, and it must not enforce a key.
"""

import re
import sys
import types
import typing
from pathlib import Path

import httpx
import typing_extensions
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses

client = httpx.Client(base_url=sys.argv[1], timeout=120)
MODEL = client.get("/v1/models").json()["data"][0]["id"]
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
PIXELS = ["UDUgMSAxIDI1NSBh", "UDUgMSAxIDI1NSBi"]

# Values that a field's type does not tell, by its name or by its parent's and its own.
SAMPLES = {
    "model": [MODEL, "another"],
    "max_tokens": [2000, 2001],
    "budget_tokens": [1024, 1025],
    "top_p": [0.5, 0.25],
    "logit_bias": [{"1": 1}, {"2": 1}],
    "definition": ['start: "a"', 'start: "b"'],
    "arguments": ['{"a": "x"}', '{"a": "y"}'],
    **{key: [SCHEMA, {**SCHEMA, "required": ["a"]}] for key in ["parameters", "schema", "input_schema"]},
    **dict.fromkeys(["data", "file_data"], PIXELS),
    **{key: [f"data:;base64,{pixel}" for pixel in PIXELS] for key in ["url", "image_url", "file_url"]},
}
# The types call them optional, but there is nothing to render without them.
NEEDED = {"type", "content", "file_data", "image_url"}
# What other fields need beside them.
COMPANY = {
    "stream_options": {"stream": True},
    "top_logprobs": {"logprobs": True, "include": ["message.output_text.logprobs"]},
    "function_call": {"functions": [{"name": "x"}, {"name": "y"}]},
}
# These change the reply and not the prompt, or need more than a sample, or only some templates show them.
# tests/binary covers each.
USED_ELSEWHERE = {
    *["background", "store", "include", "echo", "previous_response_id", "item_reference", "truncation"],
    *["allowed_tools", "message.role", "file_url"],
    *["id", "call_id", "tool_call_id", "tool_use_id", "messages.name", "function_call_output.name"],
    *["function_call_output.namespace", "defer_loading", "file_id"],
}


def members(annotation):
    """The alternatives of a union, without wrappers and None."""
    origin = typing.get_origin(annotation)
    if isinstance(annotation, typing_extensions.TypeAliasType):
        return members(annotation.__value__)
    if origin in (typing.Union, types.UnionType):
        return [member for argument in typing.get_args(annotation) for member in members(argument)]
    return [] if annotation is type(None) else [annotation]


def fields(kind):
    return typing_extensions.get_type_hints(kind)


def required(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return [name for name, hint in hints.items() if "Required[" in str(hint)[:40] or name in NEEDED]


def element(kind):
    origin = typing.get_origin(kind)
    if isinstance(origin, type) and not issubclass(origin, dict) and hasattr(origin, "__iter__"):
        return typing.get_args(kind)[0]
    return typing.get_args(kind)[0] if "SequenceNotStr" in str(kind)[:40] else None


def values(kind, name):
    """Some values of a type that is no union. The first is the plainest."""
    if typing_extensions.is_typeddict(kind):
        hints = fields(kind)
        return [{key: values(members(hints[key])[0], key)[0] for key in required(kind)}]
    if element(kind):
        return [[value] for member in members(element(kind)) for value in values(member, name)]
    if typing.get_origin(kind) in (typing.Literal, typing_extensions.Literal):
        return SAMPLES.get(name) if name == "model" else list(typing.get_args(kind))
    plain = {str: ["x", "y"], bool: [True, False], int: [1, 2], float: [0.5, 1.5]}
    return SAMPLES.get(name) or plain.get(kind, [{"a": "x"}, {"a": "y"}])


class Dialect:
    def __init__(self, title, route, base, history, tool):
        self.title, self.route, self.base, self.history, self.tool = title, route, base, history, tool
        page = (Path(__file__).parent / "../../docs/dialects.md").read_text().partition("## Fields without effect")[2]
        rows = [row for row in page.splitlines() if re.match(rf"\| [^|]*({title}|All)", row)]
        self.documented = set(re.findall(r"`([^`]+)`", " ".join(row.split("|")[2] for row in rows)))
        self.faults, self.seen, self.count = [], set(), 0

    def render(self, body):
        body = {**self.base, **body}
        for name in list(body):
            body = COMPANY.get(name, {}) | body
        if "tool_choice" in body or "parallel_tool_calls" in body:
            body.setdefault("tools", [self.tool("x"), self.tool("y")])
        response = client.post(self.route + "/render", json=body, headers={"X-Request-Id": "a"})
        assert response.status_code < 500, (body, response.text)
        return response.json()["error"]["message"] if response.is_error else response.json()

    def check(self, kind, place, parent, sample=None):
        """`place` makes a request from a value of the kind."""
        if kind in self.seen:
            return
        sample = values(kind, parent)[0] if sample is None else sample
        own, plain = sample.get("type", parent), self.render(place(sample))
        if own in self.documented | USED_ELSEWHERE or self.is_settled(sample, parent, plain):
            return
        self.seen.add(kind)
        if isinstance(plain, str):
            return self.faults.append(f"{parent}: {sample} fails: {plain}")
        for name, hint in fields(kind).items():
            self.count += 1
            if name == "type" or {name, f"{parent}.{name}", f"{own}.{name}"} & (self.documented | USED_ELSEWHERE):
                continue

            def inside(value, name=name):
                # An item of the history may be no whole chat.
                is_history = not sample and name == self.history and isinstance(value, list)
                return place(sample | {name: [USER, *value] if is_history else value})

            options = [value for member in members(hint) for value in values(member, name)]
            results = [self.render(inside(value)) for value in options]
            refusals = [result for result in results if isinstance(result, str) and name in result]
            changes = [result for result in results if not isinstance(result, str) and result != plain]
            if len(refusals) == len(results):
                continue
            nested = [
                (inner, bool(element(member)))
                for member in members(hint)
                for inner in (members(element(member)) if element(member) else [member])
                if typing_extensions.is_typeddict(inner)
            ]
            if not (refusals or changes or nested) and len(options) > (name in sample):
                self.faults.append(f"{parent}: {own}.{name} changes nothing")
            for inner, is_listed in nested:
                self.check(inner, (lambda value, inside=inside: inside([value])) if is_listed else inside, name)

    def is_settled(self, sample, parent, result):
        """Whether a kind as a whole is refused by name, is a provider's tool, or is recounted to the model."""
        own = sample.get("type", parent)
        if isinstance(result, str):
            return (own in result or result.startswith(parent + " asks")) and "not support" in result
        if not sample or self.history is None:
            return False
        if parent in ("tools", "definition", "environment"):
            tool = {"type": "shell", "environment": sample} if parent == "environment" else sample
            if self.render({"tools": [tool]}) == self.render({}):
                return True
        prompt = client.post("/detokenize", json={"tokens": result["token_ids"]}).json()["prompt"]
        return (
            f'"type":"{own}"' in prompt.partition("[{")[2]
            or f'left out here: it is a content part of type "{own}"' in prompt
        )


DIALECTS = [
    (
        Dialect("Completions", "/v1/completions", {"prompt": "Hi"}, None, None),
        [completions.CompletionCreateParamsStreaming],
    ),
    (
        Dialect(
            "Chat", "/v1/chat/completions", {"messages": [USER]}, "messages", lambda name: {"function": {"name": name}}
        ),
        [chat.CompletionCreateParamsStreaming],
    ),
    (
        Dialect(
            "Responses", "/v1/responses", {"input": [USER]}, "input", lambda name: {"type": "function", "name": name}
        ),
        [responses.ResponseCreateParamsStreaming],
    ),
    (
        Dialect(
            "Messages",
            "/v1/messages",
            {"model": MODEL, "max_tokens": 2000, "messages": [USER]},
            "messages",
            lambda name: {"name": name, "input_schema": SCHEMA},
        ),
        [messages.MessageCreateParamsStreaming, beta_messages.MessageCreateParamsStreaming],
    ),
]

for dialect, roots in DIALECTS:
    for root in roots:
        dialect.check(root, lambda body: body, "request", {})
    print(f"{dialect.title}: {dialect.count} fields", *dialect.faults, sep="\n  ")
sys.exit(any(dialect.faults for dialect, _ in DIALECTS))
