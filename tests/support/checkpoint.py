"""A tiny model as transformers' `save_pretrained` writes it, and what transformers would compute from it."""

import json

import numpy as np
from gguf.vocab import bytes_to_unicode

from llmuxd.tools.soak.tiny_models import CHATML

SPECIALS = ["<|im_start|>", "<|im_end|>", "<|stop|>"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
MERGES = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["1", "2"], ["12", "3"], ["123", "4"], ["Ã", "©"]]
SCALES = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}
GRANITE_4 = SCALES | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "full_attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
}


class Checkpoint:
    """Change `files` (JSON or text) and `tensors`, and then save it."""

    def __init__(self, seed=0, **config):
        texts = [*bytes_to_unicode().values(), *map("".join, MERGES)]
        self.tokenizer = {
            "model": {
                "type": "BPE",
                "vocab": {text: row for row, text in enumerate(texts)},
                "merges": MERGES,
            },
            "pre_tokenizer": BYTE_LEVEL,
            "added_tokens": [
                {"id": row, "content": text, "special": True} for row, text in enumerate(SPECIALS, len(texts))
            ],
        }
        self.num_tokens = len(texts) + len(SPECIALS)
        self.config = {
            "model_type": "llama",
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "vocab_size": self.num_tokens,
            "tie_word_embeddings": True,
            "rope_scaling": None,
        } | config
        self.settings = {"eos_token": "<|im_end|>", "chat_template": CHATML}
        self.files = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": self.settings,
        }
        random = np.random.default_rng(seed)
        # In 64ths, which every type of float holds exactly.
        self.tensors = {
            name: (random.integers(-16, 17, shape) / 64 + ("norm" in name)).astype(np.float32)
            for name, shape in self._shapes().items()
        }

    def _shapes(self):
        config = self.config
        head, hidden = config.get("head_dim", 32), config["intermediate_size"]
        modules = {
            f"self_attn.{name}_proj": (head * heads, 64) for name, heads in zip("qkv", (2, 1, 1), strict=True)
        }
        modules["self_attn.o_proj"] = (64, 2 * head)
        if shared := config.get("shared_intermediate_size"):
            modules |= {"shared_mlp.input_linear": (2 * shared, 64), "shared_mlp.output_linear": (64, shared)}
        else:
            modules |= {
                "mlp.gate_proj": (hidden, 64),
                "mlp.up_proj": (hidden, 64),
                "mlp.down_proj": (64, hidden),
            }
        modules |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
        shapes = {"model.embed_tokens.weight": (config["vocab_size"], 64), "model.norm.weight": (64,)}
        if not config["tie_word_embeddings"]:
            shapes["lm_head.weight"] = (config["vocab_size"], 64)
        for layer in range(2):
            for name, shape in modules.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
                if len(shape) == 2 and config.get("attention_bias" if "attn" in name else "mlp_bias"):
                    shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        return shapes

    def save(self, directory, dtype="BF16", shards=1):
        directory.mkdir(parents=True, exist_ok=True)
        files = dict(self.files)
        names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        if shards == 1:
            names = ["model.safetensors"]
        places = {name: names[number % shards] for number, name in enumerate(self.tensors)}
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": places}
        for file in names:
            tensors = {name: array for name, array in self.tensors.items() if places[name] == file}
            (directory / file).write_bytes(safetensors(tensors, dtype))
        for name, content in files.items():
            (directory / name).write_text(
                content if isinstance(content, str) else json.dumps(content), "utf-8"
            )
        return directory

    def logits(self, tokens, rope_base=10000, rope_divisors=1):
        """For the token after `tokens`."""
        weights, config, head = self.tensors, self.config, self.config.get("head_dim", 32)
        frequencies = rope_base ** (-np.arange(0, head, 2) / head) / np.asarray(rope_divisors)
        angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)

        def linear(name, x):
            return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

        def norm(name, x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

        def rotate(x):
            first, second = np.split(x, 2, -1)
            return x * np.cos(angles) + np.hstack([-second, first]) * np.sin(angles)

        def attend(queries, keys, values):
            scores = rotate(queries) @ rotate(keys).T * config.get("attention_multiplier", head**-0.5)
            shares = np.tril(np.exp(scores))
            return shares / shares.sum(-1, keepdims=True) @ values

        embedding, residual = weights["model.embed_tokens.weight"], config.get("residual_multiplier", 1)
        state = embedding[tokens].astype(float) * config.get("embedding_multiplier", 1)
        for at in ("model.layers.0", "model.layers.1"):
            x = norm(f"{at}.input_layernorm", state)
            queries, keys, values = (linear(f"{at}.self_attn.{name}_proj", x) for name in "qkv")
            heads = np.hstack([attend(each, keys, values) for each in np.split(queries, 2, -1)])
            state += residual * linear(f"{at}.self_attn.o_proj", heads)
            x = norm(f"{at}.post_attention_layernorm", state)
            if "shared_intermediate_size" in config:
                gate, up = np.split(linear(f"{at}.shared_mlp.input_linear", x), 2, -1)
                down = "shared_mlp.output_linear"
            else:
                gate, up = linear(f"{at}.mlp.gate_proj", x), linear(f"{at}.mlp.up_proj", x)
                down = "mlp.down_proj"
            state += residual * linear(f"{at}.{down}", gate / (1 + np.exp(-gate)) * up)
        output = weights.get("lm_head.weight", embedding)[: self.num_tokens]
        return output @ norm("model.norm", state[-1]) / config.get("logits_scaling", 1)


def safetensors(tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in tensors.items():
        if dtype == "BF16":
            stored = (array.view(np.uint32) >> 16).astype(np.uint16)
        else:
            stored = array.astype({"F16": np.float16, "F32": np.float32, "I8": np.int8}[dtype])
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data
