"""The daemon's models, as OpenAI's callers name and list them. Nothing is kept, since files come and go."""

from typing import Any

from llmuxd.protocol.status import ModelInfo

_PLACE_BY_KIND = {"chat": 0, "adapter": 1}


def find_model(models: list[ModelInfo], name: str) -> ModelInfo | None:
    """As the daemon does, it minds letter case only where that tells two models apart."""
    known = {each: model for model in models for each in (model["name"], *model["aliases"])}
    alike = (model for each, model in known.items() if each.casefold() == name.casefold())
    return known.get(name) or next(alike, None)


def in_order(models: list[ModelInfo]) -> list[ModelInfo]:
    """The default chat model first, since many clients take the first that is listed."""
    return sorted(models, key=lambda model: (_PLACE_BY_KIND.get(model["kind"], 2), not model["default"]))


def embedding_model(models: list[ModelInfo], asked: str | None) -> str | None:
    """The one named, else the default, else the only one. Given None, the daemon says what it lacks."""
    if asked is not None and (known := find_model(models, asked)):
        return known["name"]
    embedders = [model for model in in_order(models) if model["kind"] == "embedding"]
    return embedders[0]["name"] if embedders and (embedders[0]["default"] or len(embedders) == 1) else None


def model_object(model: ModelInfo) -> dict[str, Any]:
    return {"id": model["name"], "object": "model", "created": 0, "owned_by": "llmuxd"}
