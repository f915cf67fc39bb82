/* Shared by the library's own files. Apps include llmuxd.h alone. */
#ifndef LLMUXD_INTERNAL_H
#define LLMUXD_INTERNAL_H

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include <msgpack.h>
#include <pthread.h>

#include "llmuxd.h"

#pragma GCC visibility push(hidden)

/* values.c: errors, and reading and building msgpack values. */

typedef struct {
    msgpack_sbuffer bytes;
    msgpack_packer packer;
    size_t num_fields;
    llmuxd_error error; /* the first thing that went wrong, if its code is set */
} lx_params;

int lx_fail(llmuxd_error *error, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
int lx_report(llmuxd_error *error, const llmuxd_error *cause);

/* The readers give nil, 0, false or "" for what is missing or of another type. */
msgpack_object lx_field(msgpack_object map, const char *key);
msgpack_object lx_item(msgpack_object array, size_t index);
size_t lx_length(msgpack_object array);
uint64_t lx_integer(msgpack_object value);
bool lx_flag(msgpack_object value);
double lx_real(msgpack_object value);
msgpack_object_str lx_text(msgpack_object value);
bool lx_is(msgpack_object value, const char *text);
void lx_copy(char *target, size_t capacity, msgpack_object value);
char *lx_duplicate(msgpack_object value);
/* Leaves `text` NULL for nil. False means no memory. */
bool lx_read_optional(msgpack_object value, char **text);
/* Gives `count` entries of `size` bytes, which the caller frees even if memory ran out before `is_whole`. */
void *lx_read_array(msgpack_object array, bool (*read)(msgpack_object value, void *entry), size_t size,
                    size_t *count, bool *is_whole);

/* The writers leave out a NULL or 0 value; after lx_key, the caller packs one. */
void lx_params_init(lx_params *params);
void lx_pack_text(msgpack_packer *packer, const char *text, size_t size);
void lx_pack_entry(msgpack_packer *packer, const char *key, const char *text);
size_t lx_count_texts(const char *const *texts);
void lx_pack_texts(msgpack_packer *packer, const char *const *texts, size_t count);
msgpack_packer *lx_key(lx_params *params, const char *key);
void lx_put_text(lx_params *params, const char *key, const char *text);
void lx_put_texts(lx_params *params, const char *key, const char *const *texts);
void lx_put_integer(lx_params *params, const char *key, uint64_t value);
void lx_put_real(lx_params *params, const char *key, double value);

/* json.c: schemas and tool arguments are JSON text to an app, and maps on the wire. */

void lx_put_json(lx_params *params, const char *key, const char *json);
void lx_pack_json(lx_params *params, const char *what, const char *json);
char *lx_to_json(msgpack_object value);

/* dial.c */

int64_t lx_now_ms(void);
int lx_dial(const char *path, int64_t deadline_ms, llmuxd_error *error);

/* connection.c */

typedef int (*lx_reader)(msgpack_object result, void *target, llmuxd_error *error);

/* Where a call that is waited for leaves its outcome. */
typedef struct {
    lx_reader read;
    void *target;
    llmuxd_error *error;
    bool done;
    int status;
} lx_waiter;

typedef struct lx_call lx_call;
struct lx_call {
    uint32_t id; /* also its stream tag */
    void (*on_token)(const char *text, size_t size, void *user);
    /* Called once, with the result or with an error. */
    void (*finish)(const lx_call *call, msgpack_object result, const llmuxd_error *error);
    llmuxd_on_reply on_reply;
    llmuxd_on_choice on_choice;
    llmuxd_on_classification on_classification;
    llmuxd_on_hits on_hits;
    llmuxd_on_done on_done;
    void *user;
    lx_waiter *waiter;
    int64_t deadline_ms; /* 0 for none; missing it ends the connection */
    lx_call *next;
};

/* A call with the next id, and empty `params` for it. */
lx_call lx_begin(llmuxd *client, lx_params *params);
void lx_remember_turn(llmuxd *client, uint64_t session, uint32_t tag);
uint32_t lx_latest_turn(llmuxd *client, uint64_t session);
uint64_t lx_message_limit(const llmuxd *client);
/* Each of these three frees `params`. */
int lx_send(llmuxd *client, uint32_t id, const char *method, lx_params *params, llmuxd_error *error);
int lx_start(llmuxd *client, lx_call call, const char *method, lx_params *params, llmuxd_error *error);
int lx_run(llmuxd *client, lx_call call, const char *method, lx_params *params, lx_reader read, void *target,
           llmuxd_error *error);

/* batches.c */

typedef struct lx_batches lx_batches;
struct lx_batches {
    const char *method;
    const char *name; /* of the collection, if any */
    const llmuxd_text_options *options;
    const void *list;
    size_t length;
    bool is_whole; /* it must go in one request */
    void (*pack)(lx_params *params, const lx_batches *job, size_t start, size_t count);
    lx_reader read; /* gets each result in turn */
    void *target;
};

/* The requests share the options' timeout_ms, and stop at the first error. */
int lx_run_batches(llmuxd *client, const lx_batches *job, llmuxd_error *error);

#pragma GCC visibility pop

#endif
