"""Clients for llmuxd, the daemon that shares one local LLM between apps."""

import importlib
from typing import TYPE_CHECKING

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.version import VERSION as __version__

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

if TYPE_CHECKING:
    from llmuxd.protocol.async_client import AsyncClient, AsyncSession, AsyncStream
    from llmuxd.protocol.client import Client, Session, Stream
    from llmuxd.protocol.shapes import Choice, Reply
else:
    # Loaded on first use: the daemon needs neither client, and a blocking one need not pay for asyncio.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'llmuxd' has no attribute {name!r}")
        module = "shapes" if name in ("Choice", "Reply") else "async_client" if "Async" in name else "client"
        return getattr(importlib.import_module(f"llmuxd.protocol.{module}"), name)
