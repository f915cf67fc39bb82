"""The seeded choices of one simulated app. The phrases are model-written."""

import json
import random
from typing import Any

from llmuxd.tools.soak.link import require

WINDOW = 512
_WINDOWS = (WINDOW, *[WINDOW // 2] * 3, *[WINDOW // 3] * 4)
_WORDS = (
    *("pump", "gate", "lamp", "why", "open", "the", "cold", "north", "tell me", "again"),
    *("温度", "🌡️", "한글", "<|im_end|>", "<tool_call>", "\n", '"', "{{ x }}"),
)
_SYSTEM_PROMPTS = (None, "Be brief.", "You run a greenhouse. Answer plainly.", "You triage a router's log.")
_PRIORITIES = ("interactive", "background", *["normal"] * 5)
_TOOL = {"name": "stop", "parameters": {"type": "object", "properties": {"now": {"type": "boolean"}}}}


class Script(random.Random):
    def text(self) -> str:
        # The number makes each text new, and so makes one session's text in another's history show.
        count = self.randint(10, 30) if self.random() < 0.02 else self.randint(1, 3)
        return " ".join([*self.choices(_WORDS, k=count), str(self.randrange(1000))])

    def opening(self, with_tools: bool) -> dict[str, Any]:
        system = self.text()[:40] if self.random() < 0.1 else self.choice(_SYSTEM_PROMPTS)
        if with_tools and self.random() < 0.03:
            return {"system": system, "tools": [_TOOL]}
        return {
            "system": system,
            "priority": self.choice(_PRIORITIES),
            "window": self.choice(_WINDOWS),
        }

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": self.randint(1, 3), "stream": self.random() < 0.5 or None}
        if self.random() < 0.3:
            # Hot enough for stray bytes and special tokens.
            options |= {"temperature": self.choice((0.7, 5)), "seed": self.getrandbits(32)}
        else:
            options["temperature"] = 0
        if self.random() < 0.1:
            options["stop"] = [self.choice("aeiost ") + self.choice(("", "n"))]
        return options

    def constraint(self) -> dict[str, Any]:
        """One of very many, so that the cache of grammars fills and turns over."""
        least = self.randrange(500)
        if self.random() < 0.3:
            return {"grammar": f'root ::= "{least}" [a-c] [a-c]?', "max_tokens": 8}
        number = {"type": "integer", "minimum": least, "maximum": least + self.randrange(50)}
        schema = {"type": "object", "properties": {"n": number}, "required": ["n"]}
        return {"json_schema": schema, "max_tokens": 16}


def check_constraint(constraint: dict[str, Any], text: str) -> None:
    if "grammar" in constraint:
        fits = text.rstrip("abc") == constraint["grammar"].split('"')[1] and not text.isdigit()
    else:
        bounds = constraint["json_schema"]["properties"]["n"]
        fits = bounds["minimum"] <= json.loads(text)["n"] <= bounds["maximum"]
    require(fits, "a reply within its schema or grammar", constraint, text)
