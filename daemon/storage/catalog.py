"""The models that clients may name: the default one, and every GGUF file in the model directory."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from llmuxd.daemon.storage.model_file import ModelFile, is_later_shard
from llmuxd.daemon.storage.model_store import SHORT_NAMES
from llmuxd.protocol.errors import Code, LlmuxdError

_MOST_ENTRIES = 1024  # of the directory and its subfolders
MOST_MODELS = 128


def name_of(path: Path) -> str:
    return path.stem.encode(errors="replace").decode()


class Catalog:
    def __init__(self, default: ModelFile, directory: Path | None) -> None:
        self._default = default
        self._directory = directory
        self._files: dict[str, ModelFile] = {}  # under each of their names
        self._links: dict[str, Path] = {}  # that gave a name to a file which is served from another path
        self.scan()

    def scan(self) -> dict[ModelFile, list[str]]:
        """Looks at the directory again, and gives each model with its other names."""
        default = self._default.current() or self._default
        by_path = {os.path.realpath(default.path): default}
        files, paths = {default.name: default}, {default.name: default.path}
        for path in self._model_paths():
            name = name_of(path)
            if name not in files and len(by_path) < MOST_MODELS:
                try:
                    files[name] = by_path.setdefault(os.path.realpath(path), ModelFile.at(name, path))
                except OSError:
                    continue
                paths[name] = path
        for short, stem in SHORT_NAMES.items():
            if stem in files and short not in files:
                files[short], paths[short] = files[stem], paths[stem]
        self._files = files
        self._links = {name: path for name, path in paths.items() if path != files[name].path}
        aliases: dict[ModelFile, list[str]] = {file: [] for file in by_path.values()}
        for name, file in self._files.items():
            if name != file.name:
                aliases[file].append(name)
        return aliases

    def _model_paths(self) -> list[Path]:
        """Where two have one name, the shallower is served. A link is only another name for its target."""
        paths = (
            path
            for path in itertools.islice(self._entries(), _MOST_ENTRIES)
            if path.suffix.lower() == ".gguf"
        )
        models = [path for path in paths if os.path.isfile(path) and not is_later_shard(path)]
        return sorted(models, key=lambda path: (os.path.islink(path), len(path.parts), path))

    def _entries(self) -> Iterator[Path]:
        for folder, subfolders, names in os.walk(self._directory) if self._directory else ():
            # An unfinished pull is hidden.
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            yield from (Path(folder, name) for name in (*names, *subfolders) if not name.startswith("."))

    def find(self, name: str | None) -> ModelFile | None:
        """What the name means now. The default model, for no name."""
        name = self._default.name if name is None else name
        with contextlib.suppress(KeyError, OSError):
            known, link = self._files[name], self._links.get(name)
            if link is None or link.samefile(known.path):
                return ModelFile.at(known.name, known.path)
        self.scan()
        alike = (file for other, file in self._files.items() if other.casefold() == name.casefold())
        file = self._files.get(name) or next(alike, None)
        return file and file.current()

    def not_found(self, name: str | None) -> LlmuxdError:
        known = [each for each, file in self._files.items() if file.current()]
        message = f"there is no model {self._default.name if name is None else name!r}; "
        message += f"the models are {', '.join(known)}" if known else "every model's file is gone"
        return LlmuxdError(Code.NOT_FOUND, message, parameter="model", known=known)
