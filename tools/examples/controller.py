"""Turns each line of standard input into one JSON command for a home controller.

echo "switch the kitchen light off" | python tools/examples/controller.py
"""

import json
import sys

from llmuxd import Client, LlmuxdError

SCHEMA = {
    "type": "object",
    "properties": {
        "room": {"enum": ["kitchen", "bedroom", "bathroom", "garage", "living room"]},
        "device": {"enum": ["light", "fan", "heater", "door"]},
        "action": {"enum": ["on", "off", "open", "close"]},
    },
    "required": ["room", "device", "action"],
    "additionalProperties": False,
}


def main() -> None:
    # A session's schema is shown to the model and constrains every reply.
    with Client() as client, client.open("Turn the user's command into JSON.", json_schema=SCHEMA) as session:
        for command in filter(None, map(str.strip, sys.stdin)):
            reply = session.chat(command)
            # Only a reply that ends in "stop" is whole, and so certain to match the schema.
            if reply.finish == "stop":
                print(json.dumps(json.loads(reply.text)), flush=True)
            else:
                print(f"no command: the reply ended in {reply.finish}", file=sys.stderr)
            # Commands are independent. The system prompt stays cached, so the next one is as quick.
            session.reset()


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
