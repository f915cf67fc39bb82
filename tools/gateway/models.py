"""The daemon's models, as OpenAI's callers name and list them. Nothing is kept, since files come and go."""

from typing import Any

from llmuxd.protocol.status import ModelInfo


def find_model(models: list[ModelInfo], name: str) -> ModelInfo | None:
    """A model's own name counts before another's alias."""
    named = [model for model in models if model["name"] == name]
    return next(iter(named or [model for model in models if name in model["aliases"]]), None)


def chat_models(models: list[ModelInfo]) -> list[ModelInfo]:
    """The default first, since many clients take the first that is listed."""
    return sorted(
        (model for model in models if model["kind"] == "chat"), key=lambda model: not model["default"]
    )


def model_object(model: ModelInfo) -> dict[str, Any]:
    return {"id": model["name"], "object": "model", "created": 0, "owned_by": "llmuxd"}
