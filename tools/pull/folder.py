"""The files that `save_pretrained` writes, on this machine or still on the hub."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MAX_TEXT_BYTES = 128 * MIB
USE_UPSTREAM = "llama.cpp's convert_hf_to_gguf.py knows more: put the file that it makes in the store"


class Folder:
    """`fetch` is called only for the files that are read, so that a refusal comes before a long download."""

    def __init__(self, title: str, names: Collection[str], fetch: Callable[[str], Path]) -> None:
        self.title = title
        self._names = names
        self._fetch = fetch
        self._paths: dict[str, Path] = {}

    @classmethod
    def local(cls, directory: Path) -> Folder:
        # sentence-transformers keeps each module's settings in a numbered folder.
        modules = (str(path.relative_to(directory)) for path in directory.glob("[0-9]*_*/config.json"))
        return cls(str(directory), [*os.listdir(directory), *modules], directory.joinpath)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def is_adapter(self) -> bool:
        return any(name.startswith(("adapter_model.", "adapter_config.")) for name in self._names)

    def path(self, name: str) -> Path:
        if name not in self._paths:
            if name not in self:
                hint = ": save the tokenizer there too" if name.startswith("tokenizer") else ""
                raise bad_input(f"{self.title} has no {name}{hint}")
            if not (path := self._fetch(name)).is_file():
                # A snapshot in the hub's cache is made of links, which a plain copy breaks.
                kind = "a broken link: copy the folder with `cp -rL`" if path.is_symlink() else "not a file"
                raise bad_input(f"{name} in {self.title} is {kind}")
            self._paths[name] = path
        return self._paths[name]

    @contextlib.contextmanager
    def interpreting(self, name: str) -> Iterator[None]:
        """Blames the file for whatever its content makes go wrong."""
        try:
            yield
        except KeyError as error:
            raise bad_input(f"{name} in {self.title} lacks {error}") from None
        except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
            raise bad_input(f"{name} in {self.title} is damaged or cut short: {error}") from None

    def text(self, name: str) -> str:
        with self.interpreting(name):
            if self.path(name).stat().st_size > _MAX_TEXT_BYTES:
                raise ValueError(f"it is over {_MAX_TEXT_BYTES // MIB} MiB")
            return self.path(name).read_text("utf-8-sig")  # editors on Windows add a byte order mark

    def parsed(self, name: str) -> Any:
        with self.interpreting(name):
            return json.loads(self.text(name))

    def json(self, name: str) -> dict[str, Any]:
        with self.interpreting(name):
            if not isinstance(content := self.parsed(name), dict):
                raise ValueError("it is not a JSON object")
            return content

    def settings(self, name: str) -> dict[str, Any]:
        """Without those that are null, which leaves them to their defaults."""
        return {key: value for key, value in self.json(name).items() if value is not None}

    def fetch_weights(self) -> int:
        """Gives their bytes."""
        return sum(self.path(file).stat().st_size for file in self.weight_files())

    def weight_files(self) -> list[str]:
        if self.is_adapter:
            if _WEIGHTS in self or _INDEX in self:
                raise bad_input(f"{self.title} holds both a PEFT adapter and a whole model: remove one")
            if _ADAPTER_WEIGHTS not in self:
                raise bad_input(f"{self.title} has no {_ADAPTER_WEIGHTS}{self._what_it_has()}")
            return [_ADAPTER_WEIGHTS]
        shards = self._shards()
        missing = [shard for shard in shards if shard not in self]
        if _WEIGHTS in self:
            # Saving over an earlier model can leave its index behind, or its weights.
            if shards and not missing and shards != [_WEIGHTS]:
                raise bad_input(f"{self.title} has both {_WEIGHTS} and shards: remove the stale weights")
            return [_WEIGHTS]
        if missing:
            raise bad_input(f"{self.title} has no {missing[0]}, which {_INDEX} lists")
        if not shards:
            raise bad_input(f"{self.title} has no {_WEIGHTS} or {_INDEX}{self._what_it_has()}")
        return shards

    def _shards(self) -> list[str]:
        if _INDEX not in self:
            return []
        with self.interpreting(_INDEX):
            return sorted(set(self.json(_INDEX)["weight_map"].values()))

    def _what_it_has(self) -> str:
        names = sorted(self._names)
        if ready := [name for name in names if name.lower().endswith(".gguf")]:
            return f", but has GGUF files, which need no converting: {', '.join(ready[:20])}"
        if any(name.startswith(("pytorch_model", "adapter_model.bin")) for name in names):
            return (
                ". Its .bin weights are pickles, which can run code and are not read: "
                "load them with transformers and call save_pretrained(safe_serialization=True)"
            )
        if checkpoints := [name for name in names if name.startswith("checkpoint-")]:
            latest = max(checkpoints, key=lambda name: (len(name), name))
            return f": give one of its checkpoints, such as {latest}"
        return ""

    def digest(self) -> str:
        """Of the files read so far. By content, since copies keep times and training keeps sizes."""
        digest = hashlib.sha256()
        for name, path in sorted(self._paths.items()):
            digest.update(os.fsencode(f"{name} {path.stat().st_size} "))
            with path.open("rb") as file:
                while piece := file.read(MIB):
                    digest.update(piece)
        return digest.hexdigest()


def count(config: dict[str, Any], key: str, default: int | None = None, most: int = 2**31) -> int:
    value = config[key] if default is None else config.get(key, default)
    if not isinstance(value, int) or not 0 < value <= most:
        raise ValueError(f"{key} is {value!r}")
    return value


def positive(config: dict[str, Any], key: str) -> float:
    if not isinstance(config[key], int | float) or not 0 < config[key] < 1e38:
        raise ValueError(f"{key} is {config[key]!r}")
    return float(config[key])
