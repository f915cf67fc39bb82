"""Downloads, converts and quantises, with progress bars. This needs the `pull` extra."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from rich.console import Console
from rich.progress import Progress

from llmuxd.tools.ctl.exit_codes import failure
from llmuxd.tools.pull.catalog import Recipe
from llmuxd.tools.pull.convert import SOURCE_FILES, convert
from llmuxd.tools.pull.quantise import quantise

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def build_model(recipe: Recipe, work: Path) -> Path:
    _console.print(f"Downloading {recipe.repository}; converting it then takes up to a minute on a PC.")
    source, unquantised, model = work / "source", work / "bf16.gguf", work / "model.gguf"
    with _hub_errors(recipe.repository):
        huggingface_hub.snapshot_download(
            recipe.repository, revision=recipe.revision, allow_patterns=SOURCE_FILES, local_dir=source
        )
    with _progress_bar("Converting") as progress:
        convert(recipe, source, unquantised, progress)
    with _progress_bar(f"Quantising to {recipe.quantisation}") as progress:
        quantise(unquantised, model, recipe.quantisation, progress)
    return model


def download_gguf(repository: str, file: str, work: Path) -> Path:
    with _hub_errors(f"{file} from {repository}"):
        model = Path(huggingface_hub.hf_hub_download(repository, file, local_dir=work))
    with model.open("rb") as downloaded:
        if downloaded.read(4) == b"GGUF":
            return model
    model.unlink()
    raise failure(f"{file} in {repository} is not a GGUF file")


@contextlib.contextmanager
def _hub_errors(wanted: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise failure(f"cannot download {wanted}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    with Progress(console=_console) as bars:
        bar = bars.add_task(title)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
