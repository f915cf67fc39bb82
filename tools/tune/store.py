"""Finds the model in the store, and a place there for its adapter, by the names that the daemon gives."""

import os
import re
from pathlib import Path

from llmuxd.daemon.storage.catalog import Catalog
from llmuxd.daemon.storage.model_file import ModelFile, read_header
from llmuxd.daemon.storage.model_store import SHORT_NAMES, models_directory
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.ctl.exit_codes import bad_input, failure
from llmuxd.tools.pull.fetch import NAME

_MAX_NAME_BYTES = 128


def _catalog() -> Catalog:
    no_default = ModelFile("", models_directory() / ".none", 0, 0, 0)
    return Catalog(no_default, models_directory())


def find_base(name: str) -> Path:
    catalog = _catalog()
    if (file := catalog.find(name)) is None:
        known = [each.name for each in catalog.scan() if each.name and read_header(each.path).kind == "chat"]
        if name.lower() in SHORT_NAMES or not known:
            hint = f"`llmuxctl pull {name.lower() if name.lower() in SHORT_NAMES else 'smollm2'}` fetches one"
        else:
            hint = f"the models are {', '.join(known)}"
        raise LlmuxdError(Code.NOT_FOUND, f"there is no model {name!r} in {models_directory()}; {hint}")
    if (kind := read_header(file.path).kind) != "chat":
        raise bad_input(f"{name} is an {kind}{' model' * (kind == 'embedding')}; only a chat model is tuned")
    return file.path


def adapter_path(name: str) -> Path:
    """An earlier adapter of this name may be replaced, and nothing else."""
    name = name.removesuffix(".gguf")
    if not re.fullmatch(NAME, name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise bad_input(
            f"{name!r} cannot name an adapter: give up to {_MAX_NAME_BYTES} letters, digits and ._+-"
        )
    if name.lower() in (taken.lower() for pair in SHORT_NAMES.items() for taken in pair):
        raise bad_input(f"the name {name!r} belongs to one of pull's models: give another --name")
    path = models_directory() / f"{name}.gguf"
    file = _catalog().find(name)
    holder = file.path if file else path if os.path.lexists(path) else None
    if holder and (holder != path or read_header(path).kind != "adapter"):
        raise bad_input(f"the name {name!r} is taken by {holder}: give another --name, or delete that file")
    if not os.access(path.parent, os.W_OK):
        raise failure(f"cannot write to {path.parent}: set LLMUXD_MODELS to a store of your own")
    return path
