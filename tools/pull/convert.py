"""Turns a folder of a model's weights into an unquantised GGUF file, without PyTorch."""

from pathlib import Path

from llmuxd.tools.pull.architecture import read_architecture
from llmuxd.tools.pull.bert import read_bert
from llmuxd.tools.pull.bert_tokenizer import read_bert_tokenizer
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.gguf_file import Progress, open_writer, write_tensors
from llmuxd.tools.pull.safetensors import read_tensors
from llmuxd.tools.pull.sentence_modules import MODULES, read_sentence_modules
from llmuxd.tools.pull.tensors import Tensors
from llmuxd.tools.pull.tokenizer import read_tokenizer

type Converter = ChatConverter | EmbeddingConverter


def converter_for(folder: Folder, common_tokens: int | None = None) -> Converter:
    """Checks all that can be checked without the weights."""
    folder.weight_files()  # first, since a folder that lacks them often lacks the other files too
    is_embedding = MODULES in folder or folder.json("config.json").get("model_type") == "bert"
    return EmbeddingConverter(folder) if is_embedding else ChatConverter(folder, common_tokens)


class ChatConverter:
    """For Llama and dense Granite."""

    def __init__(self, folder: Folder, common_tokens: int | None = None) -> None:
        self.folder = folder
        self.architecture = read_architecture(folder)
        tokenizer = read_tokenizer(folder, self.architecture.vocab_size)
        self.tokenizer = tokenizer if common_tokens is None else tokenizer.cut(common_tokens)
        self.notes = tokenizer.notes

    def write(self, target: Path, metadata: dict[str, str], progress: Progress) -> None:
        tensors = Tensors(self.architecture, read_tensors(self.folder))
        rows = [token.row for token in self.tokenizer.tokens]
        with open_writer(target, self.architecture.engine_name, metadata) as writer:
            self.architecture.write(writer)
            self.tokenizer.write(writer)
            write_tensors(writer, lambda: tensors.converted(rows), progress)


class EmbeddingConverter:
    """For BERT, as sentence-transformers saves it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        modules = read_sentence_modules(folder)
        self.architecture = read_bert(folder, modules)
        self.tokenizer = read_bert_tokenizer(folder, self.architecture.vocab_size, modules.lowers_case)
        self.notes = modules.notes

    def write(self, target: Path, metadata: dict[str, str], progress: Progress) -> None:
        stored, tokens = read_tensors(self.folder), len(self.tokenizer.texts)
        with open_writer(target, "bert", metadata) as writer:
            self.architecture.write(writer)
            self.tokenizer.write(writer)
            write_tensors(writer, lambda: self.architecture.converted(stored, tokens), progress)
