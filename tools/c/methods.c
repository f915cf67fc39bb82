/* The methods of sessions: their parameters and their results. */
#include "internal.h"

static const llmuxd_turn_options default_turn = {.temperature = LLMUXD_DEFAULT_TEMPERATURE};

static lx_call begin(llmuxd *client, lx_params *params, uint64_t session) {
    lx_call call = lx_begin(client, params);
    lx_put_integer(params, "session", session);
    return call;
}

static int read_opened(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_opened *opened = target;
    (void)error;
    opened->session = lx_integer(lx_field(result, "session"));
    opened->resumed = lx_flag(lx_field(result, "resumed"));
    opened->system_tokens = (uint32_t)lx_integer(lx_field(result, "system_tokens"));
    opened->tool_tokens = (uint32_t)lx_integer(lx_field(result, "tool_tokens"));
    return 0;
}

int llmuxd_open(llmuxd *client, const llmuxd_session_options *options, uint64_t *session, bool *resumed,
                llmuxd_error *error) {
    llmuxd_opened opened;
    if (llmuxd_open_counting(client, options, &opened, error)) return -1;
    *session = opened.session;
    if (resumed) *resumed = opened.resumed;
    return 0;
}

int llmuxd_open_counting(llmuxd *client, const llmuxd_session_options *options, llmuxd_opened *opened,
                         llmuxd_error *error) {
    lx_params params;
    lx_call call = lx_begin(client, &params);
    if (options) {
        lx_put_text(&params, "model", options->model);
        lx_put_text(&params, "adapter", options->adapter);
        lx_put_json(&params, "examples", options->examples);
        lx_put_text(&params, "system", options->system);
        lx_put_text(&params, "name", options->name);
        lx_put_json(&params, "tools", options->tools);
        lx_put_json(&params, "json_schema", options->json_schema);
        lx_put_text(&params, "priority", options->priority);
        lx_put_text(&params, "on_overflow", options->on_overflow);
        lx_put_text(&params, "on_mismatch", options->on_mismatch);
        lx_put_integer(&params, "window", options->window);
        lx_put_integer(&params, "idle_timeout_ms", options->idle_timeout_ms);
    }
    return lx_run(client, call, "session.open", &params, read_opened, opened, error);
}

static lx_call begin_turn(llmuxd *client, lx_params *params, uint64_t session, const char *text,
                          const llmuxd_turn_options *options) {
    lx_call call = begin(client, params, session);
    call.user = options->user;
    lx_put_text(params, "text", text);
    lx_put_text(params, "priority", options->priority);
    lx_put_integer(params, "timeout_ms", options->timeout_ms);
    return call;
}

static void put_tool_choice(lx_params *params, const llmuxd_turn_options *options) {
    const char *mode = options->tool_choice ? options->tool_choice : "auto";
    bool is_required = !strcmp(mode, "required");
    if (options->tool_name) {
        msgpack_pack_map(lx_key(params, "tool_choice"), 1);
        lx_pack_entry(&params->packer, "name", options->tool_name);
    } else if (options->tool_names && (is_required || !strcmp(mode, "auto"))) {
        msgpack_pack_map(lx_key(params, "tool_choice"), 2);
        lx_pack_text(&params->packer, "names", strlen("names"));
        lx_pack_texts(&params->packer, options->tool_names, lx_count_texts(options->tool_names));
        lx_pack_text(&params->packer, "required", strlen("required"));
        (is_required ? msgpack_pack_true : msgpack_pack_false)(&params->packer);
    } else {
        lx_put_text(params, "tool_choice", options->tool_choice);
    }
}

static lx_call begin_chat(llmuxd *client, lx_params *params, uint64_t session, const char *text,
                          const llmuxd_turn_options *options) {
    if (!options) options = &default_turn;
    lx_call call = begin_turn(client, params, session, text, options);
    call.on_token = options->on_token;
    lx_put_integer(params, "stream", call.id);
    if (!call.on_token) msgpack_pack_false(lx_key(params, "notify"));
    lx_remember_turn(client, session, call.id);
    if (options->temperature != LLMUXD_DEFAULT_TEMPERATURE)
        msgpack_pack_double(lx_key(params, "temperature"), options->temperature);
    lx_put_real(params, "top_p", options->top_p);
    lx_put_real(params, "min_p", options->min_p);
    lx_put_real(params, "repeat_penalty", options->repeat_penalty);
    lx_put_real(params, "frequency_penalty", options->frequency_penalty);
    lx_put_real(params, "presence_penalty", options->presence_penalty);
    lx_put_integer(params, "max_tokens", options->max_tokens);
    lx_put_integer(params, "top_k", options->top_k);
    lx_put_integer(params, "seed", options->seed);
    lx_put_texts(params, "stop", options->stop);
    lx_put_json(params, "json_schema", options->json_schema);
    lx_put_text(params, "grammar", options->grammar);
    put_tool_choice(params, options);
    if (options->single_call) msgpack_pack_false(lx_key(params, "parallel_tool_calls"));
    lx_put_text(params, "turn_id", options->turn_id);
    return call;
}

void llmuxd_reply_free(llmuxd_reply *reply) {
    for (size_t i = 0; i < reply->num_tool_calls; i++) {
        free(reply->tool_calls[i].name);
        free(reply->tool_calls[i].arguments);
    }
    free(reply->tool_calls);
    free(reply->text);
    free(reply->adjusted);
    memset(reply, 0, sizeof *reply);
}

static bool read_tool_call(msgpack_object entry, void *target) {
    llmuxd_tool_call *call = target;
    call->name = lx_duplicate(lx_field(entry, "name"));
    call->arguments = lx_to_json(lx_field(entry, "arguments"));
    return call->name && call->arguments;
}

static int read_reply(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_reply *reply = target;
    msgpack_object usage = lx_field(result, "usage"), timing = lx_field(result, "timing");
    reply->text = lx_duplicate(lx_field(result, "text"));
    reply->size = lx_text(lx_field(result, "text")).size;
    lx_copy(reply->finish, sizeof reply->finish, lx_field(result, "finish"));
    reply->dropped_turns = (uint32_t)lx_integer(lx_field(result, "dropped_turns"));
    reply->prompt_tokens = (uint32_t)lx_integer(lx_field(usage, "prompt_tokens"));
    reply->cached_tokens = (uint32_t)lx_integer(lx_field(usage, "cached_tokens"));
    reply->completion_tokens = (uint32_t)lx_integer(lx_field(usage, "completion_tokens"));
    reply->queue_ms = lx_real(lx_field(timing, "queue_ms"));
    reply->restore_ms = lx_real(lx_field(timing, "restore_ms"));
    reply->prefill_ms = lx_real(lx_field(timing, "prefill_ms"));
    reply->first_token_ms = lx_real(lx_field(timing, "first_token_ms"));
    reply->total_ms = lx_real(lx_field(timing, "total_ms"));
    msgpack_object confidence = lx_field(result, "confidence"), adjusted = lx_field(result, "adjusted");
    reply->confidence = confidence.type == MSGPACK_OBJECT_NIL ? LLMUXD_NO_CONFIDENCE : lx_real(confidence);
    bool has_calls;
    reply->tool_calls = lx_read_array(lx_field(result, "tool_calls"), read_tool_call,
                                      sizeof *reply->tool_calls, &reply->num_tool_calls, &has_calls);
    bool has_adjusted = !lx_length(adjusted) || (reply->adjusted = lx_to_json(adjusted));
    if (reply->text && has_adjusted && has_calls) return 0;
    llmuxd_reply_free(reply);
    return lx_fail(error, "out_of_memory", "no memory for the reply");
}

int llmuxd_chat(llmuxd *client, uint64_t session, const char *text, const llmuxd_turn_options *options,
                llmuxd_reply *reply, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_chat(client, &params, session, text, options);
    memset(reply, 0, sizeof *reply);
    return lx_run(client, call, "session.chat", &params, read_reply, reply, error);
}

static void finish_chat(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    llmuxd_reply reply = {0};
    llmuxd_error unreadable;
    if (!error && read_reply(result, &reply, &unreadable)) error = &unreadable;
    if (call->on_reply) call->on_reply(error ? NULL : &reply, error, call->user);
    llmuxd_reply_free(&reply);
}

int llmuxd_chat_start(llmuxd *client, uint64_t session, const char *text, const llmuxd_turn_options *options,
                      llmuxd_on_reply on_done, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_chat(client, &params, session, text, options);
    call.finish = finish_chat;
    call.on_reply = on_done;
    return lx_start(client, call, "session.chat", &params, error);
}

static lx_call begin_choose(llmuxd *client, lx_params *params, uint64_t session, const char *text,
                            const char *const *choices, const llmuxd_turn_options *options) {
    lx_call call = begin_turn(client, params, session, text, options ? options : &default_turn);
    lx_put_texts(params, "options", choices);
    return call;
}

static int read_choice(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_choice *choice = target;
    msgpack_object index = lx_field(result, "index"), probabilities = lx_field(result, "probabilities");
    (void)error;
    choice->index = index.type == MSGPACK_OBJECT_NIL ? -1 : (int)lx_integer(index);
    for (size_t i = 0; i < LLMUXD_MAX_OPTIONS; i++)
        choice->probabilities[i] = lx_real(lx_item(probabilities, i));
    return 0;
}

int llmuxd_choose(llmuxd *client, uint64_t session, const char *text, const char *const *choices,
                  const llmuxd_turn_options *options, llmuxd_choice *choice, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_choose(client, &params, session, text, choices, options);
    return lx_run(client, call, "session.choose", &params, read_choice, choice, error);
}

static void finish_choose(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    llmuxd_choice choice;
    read_choice(result, &choice, NULL);
    if (call->on_choice) call->on_choice(error ? NULL : &choice, error, call->user);
}

int llmuxd_choose_start(llmuxd *client, uint64_t session, const char *text, const char *const *choices,
                        const llmuxd_turn_options *options, llmuxd_on_choice on_done, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_choose(client, &params, session, text, choices, options);
    call.finish = finish_choose;
    call.on_choice = on_done;
    return lx_start(client, call, "session.choose", &params, error);
}

static int read_dropped_turns(msgpack_object result, void *target, llmuxd_error *error) {
    (void)error;
    if (target) *(uint32_t *)target = (uint32_t)lx_integer(lx_field(result, "dropped_turns"));
    return 0;
}

int llmuxd_append(llmuxd *client, uint64_t session, const char *role, const char *text, llmuxd_error *error) {
    return llmuxd_append_counting(client, session, role, text, NULL, error);
}

int llmuxd_append_counting(llmuxd *client, uint64_t session, const char *role, const char *text,
                           uint32_t *dropped_turns, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin(client, &params, session);
    lx_put_text(&params, "role", role);
    lx_put_text(&params, "text", text);
    return lx_run(client, call, "session.append", &params, read_dropped_turns, dropped_turns, error);
}

int llmuxd_append_calls(llmuxd *client, uint64_t session, const char *text, const llmuxd_tool_call *calls,
                        size_t num_calls, uint32_t *dropped_turns, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin(client, &params, session);
    lx_put_text(&params, "role", "assistant");
    lx_put_text(&params, "text", text);
    msgpack_pack_array(lx_key(&params, "tool_calls"), num_calls);
    for (size_t i = 0; i < num_calls; i++) {
        msgpack_pack_map(&params.packer, 1 + !!calls[i].name);
        lx_pack_entry(&params.packer, "name", calls[i].name);
        lx_pack_text(&params.packer, "arguments", strlen("arguments"));
        lx_pack_json(&params, "arguments", calls[i].arguments ? calls[i].arguments : "{}");
    }
    return lx_run(client, call, "session.append", &params, read_dropped_turns, dropped_turns, error);
}

static int run_on_session(llmuxd *client, const char *method, uint64_t session, llmuxd_error *error) {
    lx_params params;
    return lx_run(client, begin(client, &params, session), method, &params, NULL, NULL, error);
}

int llmuxd_reset(llmuxd *client, uint64_t session, llmuxd_error *error) {
    return run_on_session(client, "session.reset", session, error);
}

int llmuxd_close(llmuxd *client, uint64_t session, llmuxd_error *error) {
    return run_on_session(client, "session.close", session, error);
}

int llmuxd_abort(llmuxd *client, uint64_t session, llmuxd_error *error) {
    lx_params params;
    return lx_send(client, begin(client, &params, session).id, "session.abort", &params, error);
}

int llmuxd_abort_keeping(llmuxd *client, uint64_t session, size_t keep_bytes, llmuxd_error *error) {
    lx_params params;
    uint32_t tag = lx_latest_turn(client, session);
    if (!tag) return llmuxd_abort(client, session, error);
    lx_call call = begin(client, &params, session);
    lx_put_integer(&params, "stream", tag);
    msgpack_pack_uint64(lx_key(&params, "keep_bytes"), keep_bytes);
    return lx_send(client, call.id, "session.abort", &params, error);
}
