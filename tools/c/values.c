/* Errors, and reading and building msgpack values. */
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>

static const msgpack_object nil = {.type = MSGPACK_OBJECT_NIL};

int lx_fail(llmuxd_error *error, const char *code, const char *format, ...) {
    if (error) {
        va_list arguments;
        memset(error, 0, sizeof *error);
        snprintf(error->code, sizeof error->code, "%s", code);
        va_start(arguments, format);
        vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
    }
    return -1;
}

int lx_report(llmuxd_error *error, const llmuxd_error *cause) {
    if (error) *error = *cause;
    return -1;
}

msgpack_object lx_field(msgpack_object map, const char *key) {
    for (size_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++)
        if (lx_is(map.via.map.ptr[i].key, key)) return map.via.map.ptr[i].val;
    return nil;
}

size_t lx_length(msgpack_object array) {
    return array.type == MSGPACK_OBJECT_ARRAY ? array.via.array.size : 0;
}

msgpack_object lx_item(msgpack_object array, size_t index) {
    return index < lx_length(array) ? array.via.array.ptr[index] : nil;
}

uint64_t lx_integer(msgpack_object value) {
    return value.type == MSGPACK_OBJECT_POSITIVE_INTEGER ? value.via.u64 : 0;
}

bool lx_flag(msgpack_object value) { return value.type == MSGPACK_OBJECT_BOOLEAN && value.via.boolean; }

double lx_real(msgpack_object value) {
    bool is_real = value.type == MSGPACK_OBJECT_FLOAT64 || value.type == MSGPACK_OBJECT_FLOAT32;
    return is_real ? value.via.f64 : (double)lx_integer(value);
}

msgpack_object_str lx_text(msgpack_object value) {
    msgpack_object_str empty = {0, ""};
    return value.type == MSGPACK_OBJECT_STR && value.via.str.size ? value.via.str : empty;
}

bool lx_is(msgpack_object value, const char *text) {
    msgpack_object_str string = lx_text(value);
    return string.size == strlen(text) && !memcmp(string.ptr, text, string.size);
}

void lx_copy(char *target, size_t capacity, msgpack_object value) {
    msgpack_object_str string = lx_text(value);
    size_t size = string.size < capacity ? string.size : capacity - 1;
    /* Never cut inside a character. */
    while (size && size < string.size && (string.ptr[size] & 0xC0) == 0x80) size--;
    memcpy(target, string.ptr, size);
    target[size] = '\0';
}

char *lx_duplicate(msgpack_object value) {
    size_t capacity = (size_t)lx_text(value).size + 1;
    char *copy = malloc(capacity);
    if (copy) lx_copy(copy, capacity, value);
    return copy;
}

bool lx_read_optional(msgpack_object value, char **text) {
    return value.type == MSGPACK_OBJECT_NIL || (*text = lx_duplicate(value));
}

void *lx_read_array(msgpack_object array, bool (*read)(msgpack_object value, void *entry), size_t size,
                    size_t *count, bool *is_whole) {
    char *entries = lx_length(array) ? calloc(lx_length(array), size) : NULL;
    *count = entries ? lx_length(array) : 0;
    *is_whole = *count == lx_length(array);
    for (size_t i = 0; *is_whole && i < *count; i++) *is_whole = read(lx_item(array, i), entries + i * size);
    return entries;
}

/* Notes a failed allocation, so that no caller has to check each value that it packs. */
static int write_params(void *data, const char *bytes, size_t size) {
    lx_params *params = data;
    if (params->error.code[0]) return -1;
    if (size && msgpack_sbuffer_write(&params->bytes, bytes, size))
        return lx_fail(&params->error, "out_of_memory", "no memory for the request");
    return 0;
}

void lx_params_init(lx_params *params) {
    memset(params, 0, sizeof *params);
    msgpack_packer_init(&params->packer, params, write_params);
}

void lx_pack_text(msgpack_packer *packer, const char *text, size_t size) {
    msgpack_pack_str(packer, size);
    msgpack_pack_str_body(packer, text, size);
}

void lx_pack_entry(msgpack_packer *packer, const char *key, const char *text) {
    if (!text) return;
    lx_pack_text(packer, key, strlen(key));
    lx_pack_text(packer, text, strlen(text));
}

size_t lx_count_texts(const char *const *texts) {
    size_t count = 0;
    while (texts && texts[count]) count++;
    return count;
}

void lx_pack_texts(msgpack_packer *packer, const char *const *texts, size_t count) {
    msgpack_pack_array(packer, count);
    for (size_t i = 0; i < count; i++) lx_pack_text(packer, texts[i], strlen(texts[i]));
}

msgpack_packer *lx_key(lx_params *params, const char *key) {
    params->num_fields++;
    lx_pack_text(&params->packer, key, strlen(key));
    return &params->packer;
}

void lx_put_text(lx_params *params, const char *key, const char *text) {
    if (text) lx_pack_text(lx_key(params, key), text, strlen(text));
}

void lx_put_texts(lx_params *params, const char *key, const char *const *texts) {
    if (texts) lx_pack_texts(lx_key(params, key), texts, lx_count_texts(texts));
}

void lx_put_integer(lx_params *params, const char *key, uint64_t value) {
    if (value) msgpack_pack_uint64(lx_key(params, key), value);
}

void lx_put_real(lx_params *params, const char *key, double value) {
    if (value != 0) msgpack_pack_double(lx_key(params, key), value);
}
