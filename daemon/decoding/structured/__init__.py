"""Schemas, grammars and tool calls."""
