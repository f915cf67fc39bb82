"""Downloads, converts and quantises, with progress bars. This needs the `pull` extra."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from rich.console import Console
from rich.progress import Progress

from llmuxd.tools.ctl.exit_codes import failure
from llmuxd.tools.pull.catalog import Recipe
from llmuxd.tools.pull.convert import convert
from llmuxd.tools.pull.quantise import quantise

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def build_model(recipe: Recipe, work: Path) -> Path:
    _console.print(f"Downloading {recipe.repository}; converting it then takes up to a minute on a PC.")
    source, unquantised, model = work / "source", work / "bf16.gguf", work / "model.gguf"
    # One by one: offline, `snapshot_download` passes off the files of an interrupted pull as all of them.
    for file in recipe.files:
        _download(recipe.repository, file, source, recipe.revision)
    with _progress_bar("Converting") as progress:
        convert(recipe, source, unquantised, progress)
    with _progress_bar(f"Quantising to {recipe.quantisation}") as progress:
        quantise(unquantised, model, recipe.quantisation, progress)
    return model


def download_gguf(repository: str, file: str, work: Path) -> Path:
    model = _download(repository, file, work)
    with model.open("rb") as downloaded:
        if downloaded.read(4) == b"GGUF":
            return model
    model.unlink()
    raise failure(f"{file} in {repository} is not a GGUF file")


def _download(repository: str, file: str, directory: Path, revision: str | None = None) -> Path:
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


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    with Progress(console=_console) as bars:
        bar = bars.add_task(title)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
