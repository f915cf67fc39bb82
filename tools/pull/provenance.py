"""What a converted file was made from. It is written in the file, so that the two cannot part."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from llmuxd.daemon.storage.model_file import read_contents
from llmuxd.protocol.limits import KIB

_KEY = "llmuxd.provenance"
_NAME = "general.name"
_CACHED_SNAPSHOT = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+/?$")


def model_name(source: str) -> str:
    """What a model is called in its file, and in those of its adapters, given its repository or folder."""
    return snapshot[1] if (snapshot := _CACHED_SNAPSHOT.search(source)) else Path(source).name


class Provenance(NamedTuple):
    source: str  # a folder's absolute path, or a repository
    version: str  # a digest of the folder, or a commit
    quantisation: str
    name: str  # empty in files from before adapters, which are therefore converted again

    def metadata(self) -> dict[str, str]:
        made_from = {"source": self.source, "version": self.version, "quantisation": self.quantisation}
        return {_NAME: self.name, _KEY: json.dumps(made_from)}


def read_provenance(model: Path) -> Provenance | None:
    """None if it was not made from a folder, or cannot be read."""
    try:
        contents = read_contents(model, 32 * KIB)
        entries = contents.entries if contents else {}
        texts = {key: text for key, (_, text) in entries.items() if isinstance(text, bytes)}
        return Provenance(**json.loads(texts[_KEY.encode()]), name=texts.get(_NAME.encode(), b"").decode())
    except OSError, KeyError, ValueError, TypeError:
        return None
