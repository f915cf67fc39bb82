"""Clients for llmuxd, the daemon that shares one local LLM between apps."""
