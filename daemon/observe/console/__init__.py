"""Operator commands, shared by the serial console and llmuxctl."""
