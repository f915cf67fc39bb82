"""The daemon's models, as OpenAI's callers name and list them. Nothing is kept, since files come and go."""

from typing import Any

from llmuxd.protocol.status import ModelInfo


def find_model(models: list[ModelInfo], name: str) -> ModelInfo | None:
    """As the daemon does, it minds letter case only where that tells two models apart."""
    known = {each: model for model in models for each in (model["name"], *model["aliases"])}
    alike = (model for each, model in known.items() if each.casefold() == name.casefold())
    return known.get(name) or next(alike, None)


def chat_models(models: list[ModelInfo]) -> list[ModelInfo]:
    """The default first, since many clients take the first that is listed."""
    return sorted(
        (model for model in models if model["kind"] == "chat"), key=lambda model: not model["default"]
    )


def model_object(model: ModelInfo) -> dict[str, Any]:
    return {"id": model["name"], "object": "model", "created": 0, "owned_by": "llmuxd"}
