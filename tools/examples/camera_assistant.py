"""Turns each line of standard input into a call of one of a camera's 12 tools, or into none.

Examples pick the tool, in milliseconds. The chat model is needed only for arguments, and sees only that tool.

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
NUM_SHOWN = 5
# `llmuxctl eval` shows what each threshold would catch and lose.
MIN_CONFIDENCE = 0.5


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


def call_for(client: Client, name: str, command: str) -> str:
    if not TOOLS[name]["parameters"]["properties"]:
        return f"{name} {{}}"
    # Commands are independent, so each has a new session. Its prompt is still found in the cache.
    with open_filler(client, name) as session:
        reply = session.chat(command, tool_choice={"name": name})
    call = f"{name} {json.dumps(reply.tool_calls[0]['arguments'])}" if reply.tool_calls else name
    is_sure = reply.tool_calls and not reply.adjusted and (reply.confidence or 0) >= MIN_CONFIDENCE
    return call if is_sure else f"did you mean: {call}"


def main() -> None:
    with Client() as client:
        commands = client.collection("camera commands")
        # An item with no label is an example of "none of these". Only the first run has to embed them.
        items = [{"text": each["text"], "label": tool_of(each)} for each in EXAMPLES]
        commands.put(items, model="minilm", replace=True)
        for command in filter(None, map(str.strip, sys.stdin)):
            name = commands.classify(command, priority="interactive").label
            print(call_for(client, name, command) if name else "no action", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
