/* The methods that list models, and that free and load them. */
#include "internal.h"

void llmuxd_model_list_free(llmuxd_model_list *list) {
    for (size_t i = 0; i < list->num_models; i++) {
        llmuxd_model *model = &list->models[i];
        for (char **alias = model->aliases; alias && *alias; alias++) free(*alias);
        free(model->aliases);
        free(model->name);
        free(model->problem);
    }
    free(list->models);
    memset(list, 0, sizeof *list);
}

static bool read_model(msgpack_object info, void *target) {
    llmuxd_model *model = target;
    msgpack_object aliases = lx_field(info, "aliases");
    lx_copy(model->kind, sizeof model->kind, lx_field(info, "kind"));
    model->loaded = lx_flag(lx_field(info, "loaded"));
    model->is_default = lx_flag(lx_field(info, "default"));
    model->readable = lx_flag(lx_field(info, "readable"));
    model->bytes = lx_integer(lx_field(info, "bytes"));
    model->name = lx_duplicate(lx_field(info, "name"));
    model->aliases = calloc(lx_length(aliases) + 1, sizeof *model->aliases);
    bool is_whole = model->name && model->aliases;
    for (size_t i = 0; is_whole && i < lx_length(aliases); i++)
        is_whole = (model->aliases[i] = lx_duplicate(lx_item(aliases, i))) != NULL;
    return is_whole && lx_read_optional(lx_field(info, "problem"), &model->problem);
}

static int read_models(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_model_list *list = target;
    bool is_whole;
    list->models = lx_read_array(lx_field(result, "models"), read_model, sizeof *list->models,
                                 &list->num_models, &is_whole);
    if (is_whole) return 0;
    llmuxd_model_list_free(list);
    return lx_fail(error, "out_of_memory", "no memory for the list of models");
}

int llmuxd_models(llmuxd *client, llmuxd_model_list *list, llmuxd_error *error) {
    lx_params params;
    memset(list, 0, sizeof *list);
    return lx_run(client, lx_begin(client, &params), "models", &params, read_models, list, error);
}

static void tell_done(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    (void)result;
    if (call->on_done) call->on_done(error, call->user);
}

static lx_call telling(lx_call call, llmuxd_on_done on_done, void *user) {
    call.finish = tell_done;
    call.on_done = on_done;
    call.user = user;
    return call;
}

static lx_call begin_sleep(llmuxd *client, lx_params *params, bool hold) {
    lx_call call = lx_begin(client, params);
    if (hold) msgpack_pack_true(lx_key(params, "hold"));
    return call;
}

static int read_resident_bytes(msgpack_object result, void *target, llmuxd_error *error) {
    (void)error;
    if (target) *(uint64_t *)target = lx_integer(lx_field(result, "resident_bytes"));
    return 0;
}

int llmuxd_sleep(llmuxd *client, bool hold, uint64_t *resident_bytes, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_sleep(client, &params, hold);
    return lx_run(client, call, "sleep", &params, read_resident_bytes, resident_bytes, error);
}

int llmuxd_sleep_start(llmuxd *client, bool hold, llmuxd_on_done on_done, void *user, llmuxd_error *error) {
    lx_params params;
    lx_call call = telling(begin_sleep(client, &params, hold), on_done, user);
    return lx_start(client, call, "sleep", &params, error);
}

static lx_call begin_wake(llmuxd *client, lx_params *params, const char *model) {
    lx_call call = lx_begin(client, params);
    lx_put_text(params, "model", model);
    return call;
}

int llmuxd_wake(llmuxd *client, const char *model, llmuxd_error *error) {
    lx_params params;
    return lx_run(client, begin_wake(client, &params, model), "wake", &params, NULL, NULL, error);
}

int llmuxd_wake_start(llmuxd *client, const char *model, llmuxd_on_done on_done, void *user,
                      llmuxd_error *error) {
    lx_params params;
    lx_call call = telling(begin_wake(client, &params, model), on_done, user);
    return lx_start(client, call, "wake", &params, error);
}
