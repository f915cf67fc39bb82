"""Reads each of a document's schemas once, with its `$ref` turned into an `allOf`."""

from typing import Any

from llmuxd.daemon.decoding.structured.compilation import UnenforceableError
from llmuxd.daemon.decoding.structured.keywords import Part, draft_of, read_part
from llmuxd.daemon.decoding.structured.references import References
from llmuxd.protocol.errors import LlmuxdError


class PartReader:
    def __init__(self, root: dict[str, Any]) -> None:
        self.draft = draft_of(root)
        self.references = References(root, self.draft)
        self._parts: dict[tuple[int, bool], Part] = {}

    def read(self, schema: dict[str, Any], strictly: bool) -> Part:
        if isinstance(schema, Part):
            return schema
        if (id(schema), strictly) not in self._parts:
            try:
                part = read_part(schema, self.draft, strictly)
                self._follow_reference(part)
            except LlmuxdError as error:
                raise self.references.located(error, schema) from None
            # This is OpenAPI 3.0, whose schemas name no draft.
            if schema.get("nullable") is True and self.draft is None:
                part = Part({"anyOf": [part, Part({"type": "null"}, schema)]}, schema)
            # The part holds its source, which keeps that id from being reused.
            self._parts[id(schema), strictly] = part
        return self._parts[id(schema), strictly]

    def _follow_reference(self, part: Part) -> None:
        if "$ref" in part:
            try:
                target = self.references.target(part.pop("$ref"), part.source)
                part["allOf"] = [target, *part.get("allOf", ())]
            except UnenforceableError as error:
                part["refusal"] = error.with_traceback(None)
