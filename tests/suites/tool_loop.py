"""usage: tool_loop.py URL

Under Qwen3.5's own template, each turn of a chat must reuse all but 32 of the tokens that it has in common with
the prompt before, also when the template drops the reasoning of a tool loop.
"""

import itertools
import json
import os
import sys
import urllib.request

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def post(path, body):
    request = urllib.request.Request(
        sys.argv[1] + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def conversation(padding):
    def assistant(**fields):
        return {"role": "assistant", "reasoning": "Let me think it over. " * 8, **fields}

    messages = [{"role": "user", "content": "Hello" + " there" * padding}, assistant(content="Hello.")]
    messages.append({"role": "user", "content": "Look three times."})
    for call in map(str, range(3)):
        function = {"name": "look", "arguments": json.dumps({"where": call})}
        messages.append(assistant(content=None, tool_calls=[{"id": call, "type": "function", "function": function}]))
        messages.append({"role": "tool", "tool_call_id": call, "content": "Nothing to see. " * 6})
    return [*messages, assistant(content="I saw nothing."), {"role": "user", "content": "Thanks."}]


worst = 0
# The padding moves every boundary through a page.
for padding, preserve, think in itertools.product(range(0, 16, 3), (False, True), (False, True)):
    messages, before = conversation(padding), []
    settings = {"preserve_thinking": preserve, "enable_thinking": think}
    for count in range(1, len(messages) + 1, 2):
        chat = {"messages": messages[:count], "tools": TOOLS, "chat_template_kwargs": settings}
        tokens = post("/tokenize", chat)["tokens"]
        options = {"tool_choice": "none", "max_tokens": 20, "cache_salt": f"{padding} {settings}"}
        usage = post("/v1/chat/completions", chat | options)["usage"]
        assert usage["prompt_tokens"] == len(tokens)
        missed = len(os.path.commonprefix([tokens, before])) - usage["prompt_tokens_details"]["cached_tokens"]
        assert missed <= 32, f"{missed} tokens were computed again after {count} messages with {settings}"
        worst, before = max(worst, missed), tokens
print(f"PASS tool loop: at most {worst} shared tokens were computed again")
