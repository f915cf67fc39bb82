/* The methods that fill, list and empty collections. */
#include "internal.h"

static void pack_items(lx_params *params, const lx_batches *job, size_t start, size_t count) {
    const llmuxd_item *items = job->list;
    if (job->options->replace) msgpack_pack_true(lx_key(params, "replace"));
    msgpack_packer *packer = lx_key(params, "items");
    msgpack_pack_array(packer, count);
    for (size_t i = start; i < start + count; i++) {
        msgpack_pack_map(packer, !!items[i].text + !!items[i].label + !!items[i].id);
        lx_pack_entry(packer, "text", items[i].text);
        lx_pack_entry(packer, "label", items[i].label);
        lx_pack_entry(packer, "id", items[i].id);
    }
}

static int read_stored(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_stored *stored = target;
    (void)error;
    stored->count = (size_t)lx_integer(lx_field(result, "count"));
    stored->embedded += (size_t)lx_integer(lx_field(result, "embedded"));
    return 0;
}

int llmuxd_put(llmuxd *client, const char *collection, const llmuxd_item *items, size_t num_items,
               const llmuxd_text_options *options, llmuxd_stored *stored, llmuxd_error *error) {
    lx_batches job = {.method = "collection.put",
                      .name = collection,
                      .options = options ? options : &(llmuxd_text_options){0},
                      .list = items,
                      .length = num_items,
                      /* Each part of a replacement would drop the other parts. */
                      .is_whole = options && options->replace,
                      .pack = pack_items,
                      .read = stored ? read_stored : NULL,
                      .target = stored};
    if (stored) memset(stored, 0, sizeof *stored);
    return lx_run_batches(client, &job, error);
}

static int read_count(msgpack_object result, void *target, llmuxd_error *error) {
    (void)error;
    if (target) *(size_t *)target = (size_t)lx_integer(lx_field(result, "count"));
    return 0;
}

int llmuxd_remove(llmuxd *client, const char *collection, const char *const *ids, size_t *count,
                  llmuxd_error *error) {
    lx_params params;
    lx_call call = lx_begin(client, &params);
    lx_put_text(&params, "name", collection);
    lx_put_texts(&params, "ids", ids);
    return lx_run(client, call, "collection.remove", &params, read_count, count, error);
}

void llmuxd_collection_list_free(llmuxd_collection_list *list) {
    for (size_t i = 0; i < list->num_collections; i++) {
        free(list->collections[i].name);
        free(list->collections[i].model);
    }
    free(list->collections);
    memset(list, 0, sizeof *list);
}

static bool read_collection(msgpack_object info, void *target) {
    llmuxd_collection *collection = target;
    collection->count = (size_t)lx_integer(lx_field(info, "count"));
    collection->name = lx_duplicate(lx_field(info, "name"));
    collection->model = lx_duplicate(lx_field(info, "model"));
    return collection->name && collection->model;
}

static int read_collections(msgpack_object result, void *target, llmuxd_error *error) {
    llmuxd_collection_list *list = target;
    bool is_whole;
    list->collections = lx_read_array(lx_field(result, "collections"), read_collection,
                                      sizeof *list->collections, &list->num_collections, &is_whole);
    if (is_whole) return 0;
    llmuxd_collection_list_free(list);
    return lx_fail(error, "out_of_memory", "no memory for the list of collections");
}

int llmuxd_collections(llmuxd *client, llmuxd_collection_list *list, llmuxd_error *error) {
    lx_params params;
    memset(list, 0, sizeof *list);
    lx_call call = lx_begin(client, &params);
    return lx_run(client, call, "collection.list", &params, read_collections, list, error);
}
