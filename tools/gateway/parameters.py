"""Which parameters a request may have, and what other servers call them."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llmuxd.tools.gateway.failures import Failure, invalid

# The daemon takes these as they are, and checks their values.
PASSED_ON = {"temperature", "top_p", "top_k", "min_p", "seed", "grammar", "priority", "timeout_ms"}
PASSED_ON |= {"repeat_penalty", "frequency_penalty", "presence_penalty"}
_TRANSLATED = {"max_tokens", "stop", "json_schema", "tools", "tool_choice", "parallel_tool_calls"}
_TRANSLATED |= {"guided_choice", "stream", "model"}

# Objects of parameters. Their members are named with a dot, and Ollama's `options` without one.
_GROUPS = {"text", "reasoning", "stream_options", "chat_template_kwargs", "structured_outputs"}
_ALIASES = {
    # Where several are given, the last one here counts.
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "guided_json": "json_schema",
    "structured_outputs.json": "json_schema",
    "guided_grammar": "grammar",
    "structured_outputs.grammar": "grammar",
    "structured_outputs.choice": "guided_choice",
}

# These do not change the answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED |= {"stream_options.include_usage", "stream_options.include_obfuscation"}
_IGNORED |= {"reasoning.summary", "reasoning.generate_summary", "reasoning.context"}
_IGNORED |= {
    "cache_prompt",
    "id_slot",
    "timings_per_token",
    "return_progress",
    "reasoning_format",
}  # llama.cpp
_IGNORED |= {"keep_alive", "num_ctx", "num_thread", "num_gpu", "num_batch"}  # Ollama
_IGNORED |= {"request_id", "stream_options.continuous_usage_stats", "include_reasoning"}  # vLLM
# Nor do these, while the sampler that they tune is off.
_IGNORED |= {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"}
_IGNORED |= {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}

# Clients send these unasked, with a value that means "off".
_ONLY_AS: dict[str, list[Any]] = {
    **{name: [1] for name in ("n", "best_of", "typical_p", "tfs_z", "length_penalty")},
    **{name: [0] for name in ("top_logprobs", "n_probs", "min_tokens", "mirostat", "dynatemp_range")},
    **{name: [0] for name in ("dry_multiplier", "xtc_probability")},
    **{name: [False] for name in ("logprobs", "echo", "ignore_eos", "use_beam_search", "background")},
    **{name: [False] for name in ("think", "chat_template_kwargs.enable_thinking")},
    **{name: [False] for name in ("include_stop_str_in_output", "continue_final_message")},
    **{name: [True] for name in ("add_generation_prompt", "skip_special_tokens")},
    **{name: ["none", "minimal"] for name in ("reasoning_effort", "reasoning.effort")},
    **{name: ["medium"] for name in ("verbosity", "text.verbosity")},
    "logit_bias": [{}, []],
    "stop_token_ids": [[]],
    "modalities": [["text"]],
}

STATELESS = "is not supported, as the gateway stores nothing: send the whole conversation in input"
_REFUSALS = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), STATELESS),
    "functions": "is not supported: use tools",
    "function_call": "is not supported: use tool_choice",
}
_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


def read_parameters(payload: bytes | bytearray, own: Collection[str]) -> dict[str, Any]:
    """The parameters under their usual names, without nulls. `own` are those of this path alone."""
    given = dict(_flattened(json_object(payload, "the body")))
    for name in sorted(given.keys() - PASSED_ON - _TRANSLATED - _IGNORED - _ALIASES.keys() - set(own)):
        if name not in _ONLY_AS:
            raise invalid(name[:64], _REFUSALS.get(name, "is not supported"))
        if given[name] not in _ONLY_AS[name]:
            raise invalid(name, f"is supported only as {' or '.join(map(json.dumps, _ONLY_AS[name]))}")
    for alias, name in _ALIASES.items():
        if alias in given:
            value = given.pop(alias)
            if name != "max_tokens" and given.get(name, value) != value:
                raise invalid(alias, f"is another name for {name}, which is given a different value")
            given[name] = value
    return given


def _flattened(body: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    options = typed(body.pop("options", None) or {}, dict, "options")
    for name, value in (without_nulls(options) | without_nulls(body)).items():
        if name in _GROUPS:
            members = without_nulls(typed(value, dict, name))
            yield from ((f"{name}.{member}", item) for member, item in members.items())
        else:
            yield name, value


def named_model(given: Mapping[str, Any]) -> str | None:
    return given["model"] if isinstance(given.get("model"), str) else None


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def typed[T](value: Any, kind: type[T], param: str) -> T:
    if not isinstance(value, kind):
        raise invalid(param, f"must be {_TYPE_NAMES[kind]}")
    return value


def json_object(value: Any, what: str) -> dict[str, Any]:
    """An object, given as such or as JSON text."""
    try:
        return typed(json.loads(value) if isinstance(value, str | bytes | bytearray) else value, dict, what)
    except (ValueError, RecursionError) as error:
        raise Failure(400, "invalid_request", f"{what} is not JSON: {error}") from None
