"""A model run by the engine alone, for checking model files without the daemon."""

import ctypes
import weakref

import jinja2

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.engine.model import Model


class BareModel:
    def __init__(self, path):
        self.model = Model(path)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_outputs_max = 512, 1
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama.llama_init_from_model(self.model.handle, params)
        self._sampler = llama.llama_sampler_init_greedy()
        weakref.finalize(self, _free, self._sampler, self._context, self.model)

    def adapt(self, path):
        adapter = llama.llama_adapter_lora_init(self.model.handle, bytes(path))
        assert adapter
        adapters, scales = (llama.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1)
        assert llama.llama_set_adapters_lora(self._context, adapters, 1, scales) == 0

    def tokenize(self, text):
        data, tokens = text.encode(), (llama.llama_token * 512)()
        return tokens[: llama.llama_tokenize(self.model.vocab, data, len(data), tokens, 512, True, True)]

    def text(self, tokens):
        """Without the control tokens."""
        piece = ctypes.create_string_buffer(256)
        data = b""
        for token in tokens:
            size = llama.llama_token_to_piece(self.model.vocab, token, piece, 256, 0, False)
            data += piece.raw[:size]
        return data.decode()

    def greedy(self, prompt, count, chunk=512):
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        for start in range(0, len(prompt), chunk):
            self._decode(prompt[start : start + chunk])
        reply = []
        while len(reply) < count:
            token = llama.llama_sampler_sample(self._sampler, self._context, -1)
            if llama.llama_vocab_is_eog(self.model.vocab, token):
                break
            reply.append(token)
            self._decode([token])
        return reply

    def logits(self, prompt):
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        self._decode(prompt)
        return llama.llama_get_logits_ith(self._context, -1)[: self.model.vocab_size]

    def render(self, messages, **variables):
        template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(
            self.model.chat_template()
        )
        return template.render(messages=messages, add_generation_prompt=True, **variables)

    def answer(self, question):
        return self.text(self.greedy(self.tokenize(self.render([{"role": "user", "content": question}])), 20))

    def _decode(self, tokens):
        array = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(self._context, llama.llama_batch_get_one(array, len(tokens))) == 0


def _free(sampler, context, model):
    llama.llama_sampler_free(sampler)
    llama.llama_free(context)
    model.close()
