"""A GGUF file, and what can be told of it without loading it."""

import errno
import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

NOT_WHOLE = "is not a GGUF file, or is damaged or still being copied"

_SHARD_NAME = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.DOTALL)
FLOAT, STRING, _ARRAY = 6, 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MOST_ENTRIES = 4096
_MOST_DIMENSIONS = 4
_LONGEST_READ = 256
_LONG_KEYS = (b"llmuxd.adapter.system", b"llmuxd.adapter.tools")
_DAMAGE = (OSError, struct.error, KeyError, ValueError, OverflowError)


def shards(path: Path) -> list[Path]:
    """The engine is given the first file of a split model, and finds the others by its name."""
    if not (name := _SHARD_NAME.fullmatch(path.name)):
        return [path]
    others = (path.with_name(f"{name[1]}{number:05}{name[3]}") for number in range(2, int(name[4]) + 1))
    return [path, *filter(Path.exists, others)]


def is_later_shard(path: Path) -> bool:
    name = _SHARD_NAME.fullmatch(path.name)
    return name is not None and int(name[2]) > 1


class ModelFile(NamedTuple):
    """One version of a model's files: it is not equal to the one that replaces it."""

    name: str
    path: Path
    size: int
    modified_ns: int
    changed_ns: int  # an image may give every file the same time of modification

    @classmethod
    def at(cls, name: str, path: Path) -> ModelFile:
        size = modified = changed = 0
        for stat in map(os.stat, shards(path)):
            size += stat.st_size
            modified, changed = max(modified, stat.st_mtime_ns), max(changed, stat.st_ctime_ns)
        return cls(name, path, size, modified, changed)

    def current(self) -> ModelFile | None:
        """What is at its path now."""
        try:
            return ModelFile.at(self.name, self.path)
        except OSError:
            return None


class Header(NamedTuple):
    kind: str  # "chat", "embedding" or "adapter"
    vocab_size: int


def read_header(path: Path) -> Header:
    """Reads no further than the start of the vocabulary. Damage is left for the engine to describe."""
    found: dict[bytes, bytes | int] = {}
    try:
        with path.open("rb") as file:
            magic, _, _, entries = _unpack("4sIQQ", file)
            for _ in range(min(entries, _MOST_ENTRIES) if magic == b"GGUF" else 0):
                key, (value_type,) = _string(file), _unpack("I", file)
                if key == b"tokenizer.ggml.tokens":
                    found[b"vocab_size"] = _unpack("IQ", file)[1]
                    break
                # Most keys begin with the architecture's name.
                found[key if key == b"adapter.type" else key.partition(b".")[2]] = _value(value_type, file)
    except _DAMAGE:
        pass
    is_embedder = found.get(b"pooling_type") or found.get(b"attention.causal") == 0
    kind = "adapter" if found.get(b"type") == b"adapter" else "embedding" if is_embedder else "chat"
    return Header(kind, int(found.get(b"vocab_size") or 0))


class Tensor(NamedTuple):
    name: bytes
    shape: tuple[int, ...]
    type: int
    offset: int


class Contents(NamedTuple):
    entries: dict[bytes, tuple[int, bytes | int]]  # each key's type and value; an array's is empty
    tensors: list[Tensor]


def is_whole(path: Path) -> bool:
    """Whether each of its files reaches its last tensor. Unlike the engine's check, it takes no memory."""
    files, name = shards(path), _SHARD_NAME.fullmatch(path.name)
    return len(files) >= (int(name[4]) if name else 1) and all(map(read_contents, files))


def read_contents(path: Path, longest_text: int = _LONGEST_READ) -> Contents | None:
    """None if it is damaged, or ends before its last tensor."""
    try:
        with path.open("rb") as file:
            return _contents(file, longest_text)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a damaged length gives, as a seek out of range
            raise
    except _DAMAGE:
        pass
    return None


def _contents(file: BinaryIO, longest_text: int) -> Contents | None:
    magic, _, tensors, entries = _unpack("4sIQQ", file)
    if magic != b"GGUF" or max(entries, tensors) > _MOST_ENTRIES:
        return None
    contents = Contents({}, [])
    for _ in range(entries):
        key, (value_type,) = _string(file), _unpack("I", file)
        longest = longest_text if key in _LONG_KEYS else _LONGEST_READ
        contents.entries[key] = value_type, _value(value_type, file, longest)
    for _ in range(tensors):
        name, (dimensions,) = _string(file), _unpack("I", file)
        if dimensions > _MOST_DIMENSIONS:
            return None
        contents.tensors.append(Tensor(name, _unpack("Q" * dimensions, file), *_unpack("IQ", file)))
    last_offset = max((tensor.offset for tensor in contents.tensors), default=0)
    return contents if file.tell() + last_offset <= os.fstat(file.fileno()).st_size else None


def _unpack(layout: str, file: BinaryIO) -> tuple[Any, ...]:
    return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))


def _string(file: BinaryIO, longest: int = _LONGEST_READ) -> bytes:
    (length,) = _unpack("Q", file)
    text = file.read(min(length, longest))
    file.seek(length - len(text), os.SEEK_CUR)
    return text


def _value(value_type: int, file: BinaryIO, longest: int = _LONGEST_READ) -> bytes | int:
    if value_type == STRING:
        return _string(file, longest)
    if value_type != _ARRAY:
        return int.from_bytes(file.read(_SCALAR_BYTES[value_type]), "little")
    item_type, count = _unpack("IQ", file)
    if item_type in _SCALAR_BYTES:
        file.seek(count * _SCALAR_BYTES[item_type], os.SEEK_CUR)
    elif item_type == STRING:
        for _ in range(count):  # a vocabulary has hundreds of thousands
            file.seek(struct.unpack("<Q", file.read(8))[0], os.SEEK_CUR)
    else:
        raise ValueError("the engine reads no other kind of array")
    return b""
