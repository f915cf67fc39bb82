/* The methods that compare a text with a collection. */
#include "internal.h"

static lx_call begin_query(llmuxd *client, lx_params *params, const char *collection, const char *text,
                           const llmuxd_text_options *options) {
    lx_call call = lx_begin(client, params);
    lx_put_text(params, "name", collection);
    lx_put_text(params, "text", text);
    if (options) {
        call.user = options->user;
        lx_put_text(params, "priority", options->priority);
        lx_put_integer(params, "timeout_ms", options->timeout_ms);
    }
    return call;
}

static lx_call begin_classify(llmuxd *client, lx_params *params, const char *collection, const char *text,
                              const llmuxd_text_options *options) {
    lx_call call = begin_query(client, params, collection, text, options);
    if (options && options->threshold) msgpack_pack_double(lx_key(params, "threshold"), *options->threshold);
    return call;
}

void llmuxd_classification_free(llmuxd_classification *classification) {
    for (size_t i = 0; i < classification->num_labels; i++) free(classification->ranking[i].label);
    free(classification->ranking);
    free(classification->label);
    memset(classification, 0, sizeof *classification);
}

static bool read_label_score(msgpack_object entry, void *target) {
    llmuxd_label_score *ranked = target;
    ranked->score = lx_real(lx_field(entry, "score"));
    return (ranked->label = lx_duplicate(lx_field(entry, "label"))) != NULL;
}

static int read_classification(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_classification *found = target;
    bool is_whole;
    found->confidence = lx_real(lx_field(result, "confidence"));
    found->threshold = lx_real(lx_field(result, "threshold"));
    found->ranking = lx_read_array(lx_field(result, "ranking"), read_label_score, sizeof *found->ranking,
                                   &found->num_labels, &is_whole);
    if (is_whole && lx_read_optional(lx_field(result, "label"), &found->label)) return 0;
    llmuxd_classification_free(found);
    return lx_fail(error, "out_of_memory", "no memory for the labels");
}

int llmuxd_classify(llmuxd *client, const char *collection, const char *text,
                    const llmuxd_text_options *options, llmuxd_classification *classification,
                    llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_classify(client, &params, collection, text, options);
    memset(classification, 0, sizeof *classification);
    return lx_run(client, call, "collection.classify", &params, read_classification, classification, error);
}

static void finish_classify(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    llmuxd_classification classification = {0};
    llmuxd_error unreadable;
    if (!error && read_classification(result, &classification, &unreadable)) error = &unreadable;
    if (call->on_classification) call->on_classification(error ? NULL : &classification, error, call->user);
    llmuxd_classification_free(&classification);
}

int llmuxd_classify_start(llmuxd *client, const char *collection, const char *text,
                          const llmuxd_text_options *options, llmuxd_on_classification on_done,
                          llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_classify(client, &params, collection, text, options);
    call.finish = finish_classify;
    call.on_classification = on_done;
    return lx_start(client, call, "collection.classify", &params, error);
}

static lx_call begin_search(llmuxd *client, lx_params *params, const char *collection, const char *text,
                            const llmuxd_text_options *options) {
    lx_call call = begin_query(client, params, collection, text, options);
    if (options) lx_put_integer(params, "limit", options->limit);
    return call;
}

void llmuxd_hit_list_free(llmuxd_hit_list *list) {
    for (size_t i = 0; i < list->num_hits; i++) {
        free(list->hits[i].id);
        free(list->hits[i].text);
        free(list->hits[i].label);
    }
    free(list->hits);
    memset(list, 0, sizeof *list);
}

static bool read_hit(msgpack_object entry, void *target) {
    llmuxd_hit *hit = target;
    hit->score = lx_real(lx_field(entry, "score"));
    hit->id = lx_duplicate(lx_field(entry, "id"));
    hit->text = lx_duplicate(lx_field(entry, "text"));
    return hit->id && hit->text && lx_read_optional(lx_field(entry, "label"), &hit->label);
}

static int read_hits(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_hit_list *list = target;
    bool is_whole;
    list->hits =
        lx_read_array(lx_field(result, "hits"), read_hit, sizeof *list->hits, &list->num_hits, &is_whole);
    if (is_whole) return 0;
    llmuxd_hit_list_free(list);
    return lx_fail(error, "out_of_memory", "no memory for the hits");
}

int llmuxd_search(llmuxd *client, const char *collection, const char *text,
                  const llmuxd_text_options *options, llmuxd_hit_list *list, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_search(client, &params, collection, text, options);
    memset(list, 0, sizeof *list);
    return lx_run(client, call, "collection.search", &params, read_hits, list, error);
}

static void finish_search(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    llmuxd_hit_list list = {0};
    llmuxd_error unreadable;
    if (!error && read_hits(result, &list, &unreadable)) error = &unreadable;
    if (call->on_hits) call->on_hits(error ? NULL : &list, error, call->user);
    llmuxd_hit_list_free(&list);
}

int llmuxd_search_start(llmuxd *client, const char *collection, const char *text,
                        const llmuxd_text_options *options, llmuxd_on_hits on_done, llmuxd_error *error) {
    lx_params params;
    lx_call call = begin_search(client, &params, collection, text, options);
    call.finish = finish_search;
    call.on_hits = on_done;
    return lx_start(client, call, "collection.search", &params, error);
}
