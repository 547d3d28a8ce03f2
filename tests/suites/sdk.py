"""usage: sdk.py URL [THINKING_BUDGET]

An agent's round trip through the OpenAI SDK, whole and streamed, and `parse` with nested Pydantic models. Every value
is bounded, so that even a model with random weights finishes.
"""

import datetime
import sys
from typing import Annotated, Any, Literal

import openai
from pydantic import BaseModel, Field


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    code: str = Field(pattern=r"^[A-Z]{2}\d$")


class Stop(BaseModel):
    place: Place
    nights: int = Field(ge=1, le=9)


class Trip(BaseModel):
    """Plans a trip."""

    stops: list[Stop] = Field(min_length=1, max_length=2)
    day: datetime.date
    note: Annotated[str, Field(max_length=8)] | None
    booked: bool


client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="unused", max_retries=0)
COMMON: dict[str, Any] = {"model": client.models.list().data[0].id, "seed": 1, "reasoning_effort": "none"}
BUDGET = {"thinking_token_budget": int(sys.argv[2])} if sys.argv[2:] else {}
COMMON["extra_body"] = BUDGET
QUESTION = {"role": "user", "content": "Plan a trip to Rome, as JSON."}
TOOLS = [openai.pydantic_function_tool(Trip)]


def whole(**request: Any) -> Any:
    return client.chat.completions.create(**COMMON | request).choices[0]


def streamed(**request: Any) -> Any:
    with client.chat.completions.stream(**COMMON | request) as stream:
        return stream.get_final_completion().choices[0]


arguments = []
for ask in whole, streamed:
    choice = ask(messages=[QUESTION], tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Trip"), choice
    Trip.model_validate_json(call.function.arguments, strict=True)
    arguments.append(call.function.arguments)

    messages = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
    choice = ask(
        messages=messages, tools=TOOLS, tool_choice="none", extra_body=BUDGET | {"guided_choice": ["Enjoy it."]}
    )
    assert (choice.finish_reason, choice.message.content) == ("stop", "Enjoy it."), choice
assert arguments[0] == arguments[1], arguments

parsed = client.chat.completions.parse(**COMMON, messages=[QUESTION], response_format=Trip).choices[0].message.parsed
assert isinstance(parsed, Trip) and isinstance(parsed.stops[0].place, Place), parsed
print(f"PASS SDK: called with {' '.join(arguments[0].split())}")
