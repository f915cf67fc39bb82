"""Reads GBNF, llama.cpp's grammar notation."""

import re

from llmuxd.daemon.decoding.structured.characters import ANY, complement, union, utf8_character
from llmuxd.daemon.decoding.structured.compilation import invalid, quoted, spend
from llmuxd.daemon.decoding.structured.nodes import Node, Rule, choice, repeat, series
from llmuxd.daemon.decoding.structured.notation import NotationReader
from llmuxd.protocol.errors import LlmuxdError

_SPACE = re.compile(r"\s+|#[^\r\n]*")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_DEFINITION = re.compile(rf"({_NAME.pattern})\s*::=")
_PLAIN_TEXT = re.compile(r'[^"\\]+')


def gbnf_node(text: str) -> Node:
    return _GbnfReader(text.removeprefix("\ufeff")).read()


class _GbnfReader(NotationReader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._rules: dict[str, Rule] = {}

    def error(self, problem: str) -> LlmuxdError:
        line = self.text.count("\n", 0, self.position) + 1
        return invalid(f"line {line} of the grammar: {problem}", line=line)

    def read(self) -> Node:
        root = self._rule("root")
        self._skip_space()
        while not self.at_end():
            definition = self.take_match(_DEFINITION)
            if definition is None:
                raise self.error("expected a rule, as in: name ::= ...")
            rule = self._rule(definition[1])
            if rule.parts:
                raise self.error(f"the rule {quoted(rule.name)} is defined twice")
            rule.define(self._alternatives(0))
        for rule in self._rules.values():
            if not rule.parts:
                raise invalid(f"the grammar does not define the rule {quoted(rule.name)}")
        return root

    def _skip_space(self) -> None:
        while self.take_match(_SPACE):
            pass

    def _rule(self, name: str) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule(name)
        return self._rules[name]

    def _alternatives(self, depth: int) -> Node:
        options = [self._series(depth)]
        while self.take("|"):
            options.append(self._series(depth))
        return choice(options)

    def _series(self, depth: int) -> Node | bytes:
        items: list[Node | bytes] = []
        while True:
            spend(1)
            self._skip_space()
            # A rule runs until the next one begins, so it may be broken over lines anywhere.
            if self.at_end() or self.at("|", ")") or _DEFINITION.match(self.text, self.position):
                return items[0] if len(items) == 1 else series(*items)
            if items and (counts := self.quantifier()):
                items[-1] = repeat(series(items[-1]), *counts)
            else:
                items.append(self._item(depth))

    def _item(self, depth: int) -> Node | bytes:
        if self.take('"'):
            return self._literal()
        if self.take("["):
            return self._character_class()
        if self.take("."):
            return utf8_character(ANY)
        if self.take("("):
            group = self._alternatives(self.deeper(depth))
            self.expect(")")
            return group
        if name := self.take_match(_NAME):
            return self._rule(name[0])
        if self.at("<", "!<"):
            raise self.error("tokens in angle brackets are not supported; write their text in quotes")
        raise self.error(f"unexpected {quoted(self.text[self.position])}")

    def _literal(self) -> bytes:
        pieces = []
        while not self.take('"'):
            plain = self.take_match(_PLAIN_TEXT)
            pieces.append(plain[0] if plain else self.character())
        return "".join(pieces).encode()

    def _character_class(self) -> Node:
        negated, spans = self.take("^"), set()
        while not self.take("]"):
            spans.add(self.span())
        return utf8_character(complement(union(spans)) if negated else union(spans))
