"""Converts and quantises, with progress bars. This needs the `pull` extra."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input, failure
from llmuxd.tools.pull.catalog import Recipe
from llmuxd.tools.pull.convert import Converter, converter_for
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.hub import download
from llmuxd.tools.pull.provenance import model_name
from llmuxd.tools.pull.quantise import quantise
from llmuxd.tools.pull.sizing import weight_bytes

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def build_recipe(recipe: Recipe, work: Path) -> Path:
    console.print(f"Downloading {recipe.repository}; converting it then takes up to a minute on a PC.")
    fetch = functools.partial(
        download, recipe.repository, directory=work / "source", revision=recipe.revision
    )
    folder = Folder(recipe.repository, recipe.files, fetch)
    # One by one: offline, `snapshot_download` passes off the files of an interrupted pull as all of them.
    for file in recipe.files:
        folder.path(file)
    metadata = {"general.name": model_name(recipe.repository)}
    return build(converter_for(folder, recipe.common_tokens), recipe.quantisation, metadata, work)


def build(converter: Converter, quantisation: str, metadata: dict[str, str], work: Path) -> Path:
    unquantised, model = work / "unquantised", work / "quantised"
    for left_by_a_kill in (unquantised, model):
        left_by_a_kill.unlink(missing_ok=True)
    _require_disk(work, converter.folder.fetch_weights() + weight_bytes(converter.architecture, quantisation))
    try:
        with _progress_bar("Converting") as progress:
            converter.write(unquantised, metadata, progress)
        with _progress_bar(f"Quantising to {quantisation}") as progress:
            quantise(unquantised, model, quantisation, progress)
    except BaseException:
        model.unlink(missing_ok=True)
        raise
    finally:
        unquantised.unlink(missing_ok=True)
    try:
        Model(model, dry_run=True).close()
    except StartupError as error:
        raise bad_input(f"the engine refuses the converted model: {error}") from None
    return model


def _require_disk(work: Path, needed_bytes: int) -> None:
    """Finding out by writing would fill the disk for other programs, and the engine names no cause."""
    if (free_bytes := shutil.disk_usage(work).free) < needed_bytes:
        raise failure(
            f"converting needs about {needed_bytes // MIB + 1} MiB of disk in {work.parent}, "
            f"which has {free_bytes // MIB} MiB free: make room, or set LLMUXD_MODELS to another directory"
        )


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    with Progress(console=console) as bars:
        bar = bars.add_task(title)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
