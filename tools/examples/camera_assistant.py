"""Turns each line of standard input into a call of one of a camera's 12 tools, or into none.

Examples pick the tool, in milliseconds. The chat model is needed only for arguments, and sees only that tool.
It must be a model with tools, such as Granite.

Negation defeats `classify`: "don't stop recording" is taken for stop_recording, with full confidence. No
threshold catches all of that, so always ask before what cannot be undone.

    llmuxctl pull --no-default minilm
    echo "zoom in to 4x" | python tools/examples/camera_assistant.py
"""

import json
import sys
from pathlib import Path
from typing import Any

from llmuxd import Client, LlmuxdError, Session

DATA = Path(__file__).with_name("camera")
TOOLS = {tool["name"]: tool for tool in json.loads((DATA / "tools.json").read_bytes())}
EXAMPLES = [json.loads(line) for line in (DATA / "examples.jsonl").read_bytes().splitlines()]
COLLECTION = "camera commands"
NUM_SHOWN = 5
# `llmuxctl eval` shows what each threshold would catch and lose.
MIN_CONFIDENCE = 0.5
ALWAYS_ASK = {"delete_last"}


def open_filler(client: Client, name: str) -> Session:
    """A session that knows one tool, and a few of its calls that differ in their arguments."""
    shown = {str(each["answer"]): each for each in EXAMPLES if tool_of(each) == name}
    messages = []
    for example in list(shown.values())[:NUM_SHOWN]:
        messages.append({"role": "user", "text": example["text"]})
        messages.append({"role": "assistant", "text": "", "tool_calls": [example["answer"]]})
    return client.open(tools=[TOOLS[name]], examples=messages, priority="interactive")


def tool_of(example: dict[str, Any]) -> str | None:
    return example["answer"]["name"] if example["answer"] else None


def fill(client: Client, name: str, command: str) -> tuple[str, float]:
    """The call with its arguments, and the confidence in them."""
    # Commands are independent, so each has a new session. Its prompt is still found in the cache.
    with open_filler(client, name) as session:
        reply = session.chat(command, tool_choice={"name": name})
    if not reply.tool_calls:
        return name, 0
    call = f"{name} {json.dumps(reply.tool_calls[0]['arguments'])}"
    return call, 0 if reply.adjusted else reply.confidence or 0


def action_for(client: Client, command: str) -> str:
    found = client.collection(COLLECTION).classify(command, priority="interactive")
    if (name := found.label) is None:
        return "no action"
    has_arguments = TOOLS[name]["parameters"]["properties"]
    call, confidence = fill(client, name, command) if has_arguments else (f"{name} {{}}", found.confidence)
    return call if confidence >= MIN_CONFIDENCE and name not in ALWAYS_ASK else f"did you mean: {call}"


def main() -> None:
    with Client() as client:
        # An item with no label is an example of "none of these". Only the first run has to embed them.
        items = [{"text": each["text"], "label": tool_of(each)} for each in EXAMPLES]
        client.collection(COLLECTION).put(items, model="minilm", replace=True)
        for command in filter(None, map(str.strip, sys.stdin)):
            try:
                print(action_for(client, command), flush=True)
            except LlmuxdError as error:
                print(f"error: {error}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
