"""What a session's history should be, worked out from the replies alone."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass
class Transcript:
    system: str | None
    messages: list[Message] = field(default_factory=list)

    def add(self, role: str, text: str, **extra: Any) -> None:
        self.messages.append({"role": role, "text": text, **extra})

    def drop(self, turns: int) -> None:
        for _ in range(turns):
            del self.messages[0]
            while self.messages and self.messages[0]["role"] != "user":
                del self.messages[0]

    def apply(self, asked: str, reply: dict[str, Any] | None) -> bool:
        """False if the turn failed or was aborted, and so changed nothing."""
        if reply is None or reply["finish"] == "aborted":
            return False
        self.drop(reply["dropped_turns"])
        self.add("user", asked)
        calls = {"tool_calls": reply["tool_calls"]} if reply["tool_calls"] else {}
        self.add("assistant", reply["text"], **calls)
        return True

    def to_wire(self) -> list[Message]:
        return ([{"role": "system", "text": self.system}] if self.system else []) + self.messages
