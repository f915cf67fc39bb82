"""Downloads from Hugging Face, and says why when it cannot."""

import re
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub.errors import LocalEntryNotFoundError

from llmuxd.tools.ctl.exit_codes import failure

_LISTING_TIMEOUT_S = 60
# People set it to a huge number for "never", which the HTTP library cannot wait for.
huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 86_400)


def list_repository(repository: str) -> tuple[str, list[str]]:
    """Its latest commit, and the files at its top, with the settings of sentence-transformers' modules."""
    try:
        info = huggingface_hub.model_info(repository, timeout=_LISTING_TIMEOUT_S)
    except Exception as error:
        raise failure(
            f"{repository} is not a folder here, and cannot be listed as a repository: {_explain(error)}"
        ) from error
    names = [file.rfilename for file in info.siblings or []]
    return info.sha or "main", [name for name in names if re.fullmatch(r"[^/]+|\d+_\w+/config\.json", name)]


def download_gguf(repository: str, file: str, work: Path) -> Path:
    model = download(repository, file, work)
    with model.open("rb") as downloaded:
        if downloaded.read(4) == b"GGUF":
            return model
    model.unlink()
    raise failure(f"{file} in {repository} is not a GGUF file")


def download(repository: str, file: str, directory: Path | None = None, revision: str | None = None) -> Path:
    """With no `directory`, into the hub client's own cache."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision, local_dir=directory))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise failure(f"cannot download {file} from {repository}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    detail = " ".join(str(causes[-1]).split()) or type(causes[-1]).__name__
    if any(map(_is_network_fault, causes)):
        return (
            f"the network failed on the way to {huggingface_hub.constants.ENDPOINT} ({detail}). "
            "Pull again once it is back: the files that are complete are kept"
        )
    # The hub's client blames the connection for a server's error too, and gives the truth as the cause.
    return detail if isinstance(error, LocalEntryNotFoundError) else " ".join(str(error).split())


def _is_network_fault(error: BaseException) -> bool:
    # By name, since which HTTP library the hub's client uses depends on its version.
    return any(
        kind.__name__ in ("TransportError", "ConnectionError", "Timeout") for kind in type(error).__mro__
    )
