"""Clients for llmuxd, the daemon that shares one local LLM between apps."""

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.version import VERSION as __version__

# The daemon needs neither client, and a blocking one need not pay for asyncio.
lazy from llmuxd.protocol.async_client import AsyncClient, AsyncCollection, AsyncSession, AsyncStream
lazy from llmuxd.protocol.client import Client, Collection, Session, Stream
lazy from llmuxd.protocol.shapes import Choice, Classification, Hit, Reply

__all__ = [
    "AsyncClient",
    "AsyncCollection",
    "AsyncSession",
    "AsyncStream",
    "Choice",
    "Classification",
    "Client",
    "Code",
    "Collection",
    "Hit",
    "LlmuxdError",
    "Reply",
    "Session",
    "Stream",
    "__version__",
]
