"""Converts a folder or a repository into the store, again if it has changed, and over no other model."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from llmuxd.daemon.storage.model_store import SHORT_NAMES, models_directory
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.adapter import AdapterConverter
from llmuxd.tools.pull.build import build, console
from llmuxd.tools.pull.convert import Converter, converter_for
from llmuxd.tools.pull.fetch import NAME, publish, workspace
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.hub import download, list_repository
from llmuxd.tools.pull.provenance import Provenance, model_name, read_provenance
from llmuxd.tools.pull.sizing import choose_quantisation, least_memory_bytes

_MAX_NAME_BYTES = 128


@dataclass(frozen=True)
class Choices:
    """None leaves one to its default."""

    name: str | None = None
    quantisation: str | None = None
    budget_bytes: int | None = None
    base: str | None = None  # of an adapter


def pull_folder(directory: Path, choices: Choices) -> Path:
    # A link is not followed: it names the model, and may be pointed at each new checkpoint.
    is_named = directory.name not in ("", "..")
    folder = Folder.local(directory.parent.resolve() / directory.name if is_named else directory.resolve())
    converter = _converter(folder, choices)
    folder.fetch_weights()  # so that the digest covers them
    target = _target(choices.name, Path(folder.title).name)
    with workspace(target) as work:
        _convert_if_changed(converter, folder.title, folder.digest(), choices, target, work)
    return target


def pull_repository(repository: str, choices: Choices) -> Path:
    target = _target(choices.name, model_name(repository))
    commit, names = list_repository(repository)
    with workspace(target) as work:
        # Files of an interrupted pull are fetched again if they differ, and unlisted ones are never read.
        fetch = functools.partial(download, repository, directory=work / "source", revision=commit)
        converter = _converter(Folder(repository, names, fetch), choices)
        _convert_if_changed(converter, repository.lower(), commit, choices, target, work)
    return target


def _converter(folder: Folder, choices: Choices) -> Converter | AdapterConverter:
    if not folder.is_adapter:
        converter = converter_for(folder)
        if choices.base is not None:
            raise bad_input(f"--base is for adapters, and {folder.title} holds a whole model")
        return converter
    if choices.quantisation not in (None, "F16"):
        raise bad_input(f"{folder.title} holds an adapter, which is kept as F16: leave out --quantisation")
    return AdapterConverter(folder, choices.base)


def _convert_if_changed(
    converter: Converter | AdapterConverter,
    source: str,
    version: str,
    choices: Choices,
    target: Path,
    work: Path,
) -> None:
    name, made = model_name(converter.folder.title), work / "adapter"
    if isinstance(converter, AdapterConverter):
        wanted = Provenance(source, f"{version} on {converter.base_name}", "F16", name)
        if (present := _replaceable(target, wanted)) != wanted:
            converter.write(made, wanted.metadata())
            publish(made, target)
        summary = f"an adapter for {converter.base_name}"
    else:
        model = converter.architecture
        quantisation = choices.quantisation or choose_quantisation(model, choices.budget_bytes)
        wanted = Provenance(source, version, quantisation, name)
        if (present := _replaceable(target, wanted)) != wanted:
            for note in converter.notes:
                console.print(note)
            publish(build(converter, quantisation, wanted.metadata(), work), target)
        mib = least_memory_bytes(model, quantisation) // MIB
        summary = f"{quantisation}, for a --memory of about {mib}M or more"
    outcome = "is up to date" if present == wanted else "was replaced" if present else "is ready"
    console.print(f"{target.stem} {outcome}: {summary}.")


def _target(given_name: str | None, source_name: str) -> Path:
    name = re.sub(r"[^\w.+-]+", "-", source_name).strip(".+-") if given_name is None else given_name
    name = name.removesuffix(".gguf")
    if not re.fullmatch(NAME, name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise bad_input(
            f"{name!r} cannot name a model: give --name up to {_MAX_NAME_BYTES} letters, digits and ._+-"
        )
    if name.lower() in (taken.lower() for pair in SHORT_NAMES.items() for taken in pair):
        raise bad_input(f"the name {name!r} belongs to one of pull's own models: give another with --name")
    return models_directory() / f"{name}.gguf"


def _replaceable(target: Path, wanted: Provenance) -> Provenance | None:
    """What is at `target`, if anything. Refuses if another model anywhere in the store has its name."""
    present = None
    store = models_directory()
    for path in store.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(store).parts)
        if is_hidden or path.name.casefold() != target.name.casefold():  # the daemon, too, ignores case
            continue
        present = read_provenance(path)
        if (
            path != target
            or not present
            or (present.source != wanted.source and present.version != wanted.version)
        ):
            origin = f", made from {present.source}" if present else ""
            raise bad_input(
                f"the name {target.stem!r} is taken by {path}{origin}: "
                "give another with --name, or delete that file"
            )
    return present
