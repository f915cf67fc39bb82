"""Compiles schemas, grammars and tool lists, and keeps the results within one memory budget.

A quarter of the budget is set aside for the states that running turns hold. Compiled grammars that are kept
only in case they are asked for again take up to another. The memo gets whatever the grammars leave.
"""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import compiling, invalid
from llmuxd.daemon.decoding.structured.gbnf import gbnf_node
from llmuxd.daemon.decoding.structured.json_value import checked_json, checked_text
from llmuxd.daemon.decoding.structured.matcher import Grammar
from llmuxd.daemon.decoding.structured.memo import Memo
from llmuxd.daemon.decoding.structured.nodes import Node
from llmuxd.daemon.decoding.structured.program import assemble
from llmuxd.daemon.decoding.structured.schema import schema_node
from llmuxd.daemon.decoding.structured.tool_calls import MAX_CALLS, normalise_tools, tools_node
from llmuxd.protocol.limits import Limits


class GrammarCache:
    """Safe to call from several threads while another matches."""

    def __init__(self, max_bytes: int, limits: Limits) -> None:
        self._max_bytes = max_bytes
        self._limits = limits
        self._memo = Memo(max_bytes // 2)
        self._lock = threading.Lock()
        # One at a time: a second would be no faster under the GIL, and would double the peak memory.
        self._compiler_lock = threading.Lock()
        self._recent: OrderedDict[bytes, Grammar] = OrderedDict()
        # Also those that were evicted while a turn still uses them.
        self._alive: weakref.WeakValueDictionary[bytes, Grammar] = weakref.WeakValueDictionary()

    def for_schema(self, schema: dict[str, Any]) -> Grammar:
        if not isinstance(schema, dict):
            raise invalid("'json_schema' must be a map")
        source = checked_json(schema, "json_schema", self._limits)
        return self._get("json_schema", source, lambda: schema_node(schema))

    def for_gbnf(self, text: str) -> Grammar:
        return self._get("grammar", checked_text(text, "grammar", self._limits), lambda: gbnf_node(text))

    def for_tools(
        self,
        tools: list[dict[str, Any]],
        required: bool,
        most_calls: int = MAX_CALLS,
        answer: dict[str, Any] | None = None,
    ) -> Grammar:
        source = checked_json(tools, "tools", self._limits) + checked_json(
            answer, "json_schema", self._limits
        )
        source += bytes([required, most_calls])
        return self._get(
            "tools", source, lambda: tools_node(normalise_tools(tools), required, most_calls, answer)
        )

    def _get(self, parameter: str, source: bytes, build: Callable[[], Node]) -> Grammar:
        key = hashlib.sha256(parameter.encode() + b":" + source).digest()
        with self._lock:
            if grammar := self._alive.get(key):
                return self._keep(key, grammar)
        with self._compiler_lock, compiling(self._limits.schema_depth):
            program = assemble(build())
        if program is None:
            raise invalid(f"no reply of finite length can satisfy '{parameter}'")
        grammar = Grammar(program, self._memo)
        # A grammar that is too ambiguous from its first byte is refused before its turn queues.
        grammar.start.forced()
        with self._lock:
            return self._keep(key, self._alive.setdefault(key, grammar))

    def _keep(self, key: bytes, grammar: Grammar) -> Grammar:
        if key in self._recent:
            self._recent.move_to_end(key)
            return grammar
        quarter = self._max_bytes // 4
        if self._compiled_bytes() > quarter:
            # States keep their grammar alive, so evicting means clearing the memo. Half go, to make it rare.
            self._memo.clear()
            excess = self._compiled_bytes() - quarter // 2
            while self._recent and excess > 0:
                excess -= self._recent.popitem(last=False)[1].weight
        self._recent[key] = grammar
        self._memo.max_bytes = max(3 * quarter - max(self._compiled_bytes(), quarter), quarter // 2)
        if self._memo.num_bytes > self._memo.max_bytes:
            self._memo.clear()
        return grammar

    def _compiled_bytes(self) -> int:
        return sum(grammar.weight for grammar in self._alive.values())
