"""Schemas as Pydantic writes them, with Pydantic as the judge."""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    UUID4,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    IPvAnyAddress,
    SecretStr,
    TypeAdapter,
)

from support.schemas import accepts, new_cache, random_text, spelled


class Room(enum.StrEnum):
    KITCHEN = "kitchen"
    LIVING = "客厅"


class Light(BaseModel):
    """Switches a light."""

    kind: Literal["light"] = "light"
    room: Room = Field(Room.KITCHEN, description="Where it is")
    level: int | None = Field(None, ge=0, le=100, multiple_of=5)


class Heat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["heat", "cool"]
    degrees: float = Field(gt=5, lt=30.5, examples=[21])


class Plan(BaseModel):
    name: str = Field(min_length=1, max_length=12, pattern=r"^[a-z][a-z ]*$")
    step: Annotated[Light | Heat, Field(discriminator="kind")]
    confidence: float = Field(ge=0, le=1)
    then: Plan | None = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Plan, {"name": "a", "step": {"kind": "light", "room": "客厅"}, "confidence": 0.25, "then": None}),
        (list[Heat], [{"kind": "cool", "degrees": 30.25}]),
        (Open, {"name": "x", "names": [1]}),
        (tuple[int, str, bool], [1, "x", True]),
        (dict[str, list[int]], {"a": [1, 2], "b": []}),
        (dict[Room, bool], {"kitchen": True}),
        (dict[Annotated[str, Field(pattern="^k")], int], {"key": 1}),
        (dict[str, Any], {"a": {"b": [None]}}),
        (set[Room], ["客厅", "kitchen"]),
        (datetime.datetime, "2026-01-31T08:30:00+01:00"),
        (datetime.date, "2026-12-31"),
        (datetime.time, "23:59:00Z"),
        (datetime.timedelta, "PT1H30M"),
        (uuid.UUID, "12345678-1234-1234-1234-123456789abc"),
        (UUID4, "12345678-1234-4234-8234-123456789abc"),
        (ipaddress.IPv4Address, "192.0.2.1"),
        (IPvAnyAddress, "fe80::1"),
        (Base64Bytes, "aGVsbG8="),
        (Annotated[float, Field(ge=5, le=30, multiple_of=0.5)], 21.5),
        (pathlib.Path, "/tmp/a"),
        (SecretStr, "word"),
        (bytes, "abc"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_pydantic_accepts_whatever_its_schema_allows(annotation, value):
    adapter, rng = TypeAdapter(annotation), random.Random(0)
    grammar = new_cache().for_schema(adapter.json_schema())
    assert accepts(grammar, spelled(value))
    for text in filter(None, (random_text(grammar, rng) for _ in range(60))):
        adapter.validate_json(text)


def test_a_url_field_compiles():
    grammar = new_cache().for_schema(TypeAdapter(HttpUrl).json_schema())
    assert accepts(grammar, json.dumps("https://example.org/a/b?c=d"))
