"""Clients for llmuxd, the daemon that shares one local LLM between apps."""

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.version import VERSION as __version__

# The daemon needs neither client, and a blocking one need not pay for asyncio.
lazy from llmuxd.protocol.async_client import AsyncClient, AsyncSession, AsyncStream
lazy from llmuxd.protocol.client import Client, Session, Stream
lazy from llmuxd.protocol.shapes import Choice, Reply

__all__ = [
    "AsyncClient",
    "AsyncSession",
    "AsyncStream",
    "Choice",
    "Client",
    "Code",
    "LlmuxdError",
    "Reply",
    "Session",
    "Stream",
    "__version__",
]
