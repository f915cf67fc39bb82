"""Turns a folder that PEFT saved into a GGUF LoRA adapter, without PyTorch or the base's weights."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.adapter_config import MERGE, read_adapter_config
from llmuxd.tools.pull.architecture import read_architecture
from llmuxd.tools.pull.catalog import CHAT_RECIPES
from llmuxd.tools.pull.fetch import REPOSITORY
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.gguf_file import open_writer, write_tensors
from llmuxd.tools.pull.hub import download
from llmuxd.tools.pull.provenance import model_name
from llmuxd.tools.pull.safetensors import Array, StoredTensor, read_tensors, to_float32
from llmuxd.tools.pull.tensors import expected_tensors

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


class AdapterConverter:
    """`base` is a folder, a repository or a name of pull's, in place of the one that the adapter records."""

    def __init__(self, folder: Folder, base: str | None = None) -> None:
        folder.weight_files()
        self.folder = folder
        self._config = read_adapter_config(folder)
        source = self._config.base if base is None else base
        recipe = CHAT_RECIPES.get((base or "").lower())
        source = recipe.repository if recipe else source
        self.base_name = model_name(source)
        self._architecture = read_architecture(_base_folder(source, folder))
        self._expected = {each.name: each for each in expected_tensors(self._architecture, has_head=False)}

    def write(self, target: Path, metadata: Mapping[str, str]) -> None:
        factors = self._factors()
        described = {"general.type": "adapter", "adapter.type": "lora"}
        described |= {"general.base_model.0.name": self.base_name, **metadata}
        with open_writer(target, self._architecture.engine_name, described) as writer:
            writer.add_base_model_count(1)
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self._config.alpha)
            write_tensors(writer, lambda: self._converted(factors))

    def _factors(self) -> dict[str, dict[str, StoredTensor]]:
        """A and B, for each module."""
        factors: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in read_tensors(self.folder).items():
            if re.search(r"\b(embed_tokens|lm_head)\.", name):
                raise bad_input(f"the adapter changes the embedding or the output layer ({name}). {MERGE}")
            if not (parts := _FACTOR.fullmatch(name)):
                raise bad_input(f"the adapter has {name}, which is not one of LoRA's two factors. {MERGE}")
            factors.setdefault(parts["module"], {})[parts["side"]] = tensor
        if not factors:
            raise bad_input(f"{self.folder.title} has no tensors in its adapter_model.safetensors")
        for module, pair in factors.items():
            self._check(module, {side: tensor.shape for side, tensor in pair.items()})
        return factors

    def _check(self, module: str, shapes: dict[str, tuple[int, ...]]) -> None:
        expected = self._expected.get(f"{module}.weight")
        if not expected or len(expected.shape) != 2:
            raise bad_input(f"the adapter changes {module}, and {self.base_name} has no such linear layer")
        match shapes:
            case {"A": (rank, inputs), "B": (outputs, also_rank)} if rank == also_rank > 0:
                if (outputs, inputs) != expected.shape:
                    raise bad_input(
                        f"the adapter was not made for {self.base_name}, whose {module} has the shape "
                        f"{expected.shape} and not {(outputs, inputs)}"
                    )
            case _:
                raise bad_input(f"the adapter's factors of {module} are not a pair: {shapes}")

    def _converted(self, factors: dict[str, dict[str, StoredTensor]]) -> Iterator[tuple[str, Array]]:
        for module, pair in factors.items():
            down, up = to_float32(pair["A"].map()), to_float32(pair["B"].map())
            # The engine scales every update by one alpha over its rank, so B takes any difference.
            up *= self._config.scale(module, len(down)) / (self._config.alpha / len(down))
            # B's rows are the weight's, and move with them. The parts of a fused weight share A.
            for name, rows in self._expected[f"{module}.weight"].lay_out(up):
                yield f"{name}.lora_a", _to_float16(down)
                yield f"{name}.lora_b", _to_float16(rows)


def _to_float16(array: Array) -> Array:
    with np.errstate(over="ignore"):  # the writer refuses what overflowed
        return array.astype(np.float16)


def _base_folder(source: str, adapter: Folder) -> Folder:
    """Only its config.json is read."""
    if source and Path(source, "config.json").is_file():
        return Folder.local(Path(source))
    if source and "config.json" in adapter:
        return adapter
    if not re.fullmatch(REPOSITORY, source):
        raise bad_input(
            f"{adapter.title} was made for {source!r}, which is neither a model's folder here nor a "
            "repository: name its base model with --base"
        )
    revision = next((each.revision for each in CHAT_RECIPES.values() if each.repository == source), None)
    return Folder(source, ["config.json"], functools.partial(download, source, revision=revision))
