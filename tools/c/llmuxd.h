/* The C client for llmuxd. C99, on msgpack-c. docs/clients.md has the manual.
 *
 * Threads: one thread at a time uses a connection, except that llmuxd_abort and llmuxd_abort_keeping may be
 * called from any thread (not from a signal handler) until llmuxd_disconnect.
 * Errors: a function that returns int gives 0, or -1 after filling `error`, which may be NULL.
 * Text is UTF-8. The library starts no thread and raises no SIGPIPE.
 */
#ifndef LLMUXD_H
#define LLMUXD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LLMUXD_MAX_OPTIONS 64
#define LLMUXD_DEFAULT_TEMPERATURE (-1.0)
#define LLMUXD_NO_CONFIDENCE (-1.0)

typedef struct llmuxd llmuxd;

typedef struct {
    char code[32]; /* a protocol error code, or "disconnected" */
    char message[512];
    /* From the error's details; 0 where it has none. */
    uint64_t retry_after_ms, asked, free, limit, session;
    uint64_t index; /* of the text or item that was too_large, in the caller's list */
} llmuxd_error;

/* In every kind of options, 0 and NULL leave a field to the daemon, and so does a NULL struct. */
typedef struct {
    const char *system;
    const char *name;        /* a named session outlives its connection */
    const char *tools;       /* JSON text */
    const char *json_schema; /* JSON text */
    const char *priority;    /* "interactive", "normal" or "background" */
    const char *on_overflow;
    const char *on_mismatch;
    uint32_t window;
    uint32_t idle_timeout_ms;
    const char *model; /* a name or alias that llmuxd_models lists */
    const char *adapter;
    const char *examples; /* JSON text: an array of messages that never leave the window */
} llmuxd_session_options;

typedef struct {
    uint64_t session;
    bool resumed;
    uint32_t system_tokens, tool_tokens; /* all that never leave the window; those that describe tools */
} llmuxd_opened;

typedef struct {
    /* Gets each piece of the reply: whole characters, NUL-terminated, valid during the call. */
    void (*on_token)(const char *text, size_t size, void *user);
    void *user;
    double temperature; /* the exception: 0 is greedy, and LLMUXD_DEFAULT_TEMPERATURE leaves it */
    double top_p, min_p, repeat_penalty;
    uint32_t max_tokens, top_k, seed, timeout_ms;
    const char *const *stop; /* ends with NULL */
    const char *priority;
    const char *json_schema; /* JSON text */
    const char *grammar;     /* GBNF */
    const char *tool_choice;
    const char *turn_id;
    const char *tool_name; /* the one tool to call, in place of tool_choice */
    bool single_call;      /* the reply ends after its first call */
    double frequency_penalty, presence_penalty;
    const char *const *tool_names; /* the only tools that tool_choice may call; ends with NULL */
} llmuxd_turn_options;

typedef struct {
    char *name;
    char *arguments; /* JSON text */
} llmuxd_tool_call;

typedef struct {
    char *text; /* NUL-terminated */
    size_t size;
    char finish[16]; /* "stop", "length", "aborted" or "tool_calls" */
    llmuxd_tool_call *tool_calls;
    size_t num_tool_calls;
    uint32_t dropped_turns, prompt_tokens, cached_tokens, completion_tokens;
    double queue_ms, restore_ms, prefill_ms, first_token_ms, total_ms;
    char *adjusted;    /* NULL, or a JSON array that points to the numbers that were moved to a bound */
    double confidence; /* 0 to 1 under a schema, a grammar or tools; else LLMUXD_NO_CONFIDENCE */
} llmuxd_reply;

typedef struct {
    int index; /* -1 if it was aborted */
    double probabilities[LLMUXD_MAX_OPTIONS];
} llmuxd_choice;

typedef struct {
    char *name;
    char **aliases; /* ends with NULL */
    char kind[16];  /* "chat", "embedding" or "adapter" */
    bool loaded, is_default, readable;
    uint64_t bytes; /* of its files */
    char *problem;  /* NULL, or why it cannot be loaded */
} llmuxd_model;

typedef struct {
    llmuxd_model *models;
    size_t num_models;
} llmuxd_model_list;

typedef struct {
    const char *priority;
    uint32_t timeout_ms;
    const char *model;       /* for embed and put */
    bool replace;            /* for put: drops the items that are not given */
    const double *threshold; /* for classify, in place of the collection's own */
    uint32_t limit;          /* for search */
    void *user;              /* for on_done */
} llmuxd_text_options;

typedef struct {
    float *values; /* vector i, of unit length, starts at values[i * dimensions] */
    size_t num_vectors, dimensions;
    uint32_t prompt_tokens;
} llmuxd_vectors;

typedef struct {
    const char *text;
    const char *label, *id; /* either may be NULL */
} llmuxd_item;

typedef struct {
    size_t count;    /* of the collection's items */
    size_t embedded; /* how many of those that were put had to be embedded */
} llmuxd_stored;

typedef struct {
    char *label;
    double score;
} llmuxd_label_score;

typedef struct {
    char *label;                  /* NULL when the text is like none of the examples */
    double confidence, threshold; /* the best label's score, and what it had to reach */
    llmuxd_label_score *ranking;
    size_t num_labels;
} llmuxd_classification;

typedef struct {
    char *id, *text;
    char *label; /* may be NULL */
    double score;
} llmuxd_hit;

typedef struct {
    llmuxd_hit *hits; /* the best first */
    size_t num_hits;
} llmuxd_hit_list;

typedef struct {
    char *name, *model;
    size_t count;
} llmuxd_collection;

typedef struct {
    llmuxd_collection *collections;
    size_t num_collections;
} llmuxd_collection_list;

/* A NULL path means LLMUXD_SOCKET, else the user's own daemon, else the system's.
 * Waits up to timeout_ms for a daemon that is starting. Gives NULL on failure. */
llmuxd *llmuxd_connect(const char *path, int timeout_ms, llmuxd_error *error);
/* Aborts the connection's turns, ends its unnamed sessions and frees it. Not from a callback. */
void llmuxd_disconnect(llmuxd *client);

/* These wait for their answer, so a callback may not call them. `resumed` may be NULL. */
int llmuxd_open(llmuxd *client, const llmuxd_session_options *options, uint64_t *session, bool *resumed,
                llmuxd_error *error);
/* The same, and says how much of the window is taken from the start. */
int llmuxd_open_counting(llmuxd *client, const llmuxd_session_options *options, llmuxd_opened *opened,
                         llmuxd_error *error);
/* A NULL text lets the model answer what was appended. `reply` may be freed whatever the outcome. */
int llmuxd_chat(llmuxd *client, uint64_t session, const char *text, const llmuxd_turn_options *options,
                llmuxd_reply *reply, llmuxd_error *error);
/* `choices` ends with NULL. Of `options`, only priority and timeout_ms apply. */
int llmuxd_choose(llmuxd *client, uint64_t session, const char *text, const char *const *choices,
                  const llmuxd_turn_options *options, llmuxd_choice *choice, llmuxd_error *error);
int llmuxd_append(llmuxd *client, uint64_t session, const char *role, const char *text, llmuxd_error *error);
/* The same, and says how many old turns left the window to make room. */
int llmuxd_append_counting(llmuxd *client, uint64_t session, const char *role, const char *text,
                           uint32_t *dropped_turns, llmuxd_error *error);
/* Appends an assistant's message that calls tools. `text` and `dropped_turns` may be NULL. */
int llmuxd_append_calls(llmuxd *client, uint64_t session, const char *text, const llmuxd_tool_call *calls,
                        size_t num_calls, uint32_t *dropped_turns, llmuxd_error *error);
int llmuxd_reset(llmuxd *client, uint64_t session, llmuxd_error *error);
/* Erases the session, even a named one. */
int llmuxd_close(llmuxd *client, uint64_t session, llmuxd_error *error);
void llmuxd_reply_free(llmuxd_reply *reply);
/* `list` may be freed whatever the outcome. */
int llmuxd_models(llmuxd *client, llmuxd_model_list *list, llmuxd_error *error);
void llmuxd_model_list_free(llmuxd_model_list *list);
/* Returns once the models' memory is back with the kernel. With `hold`, turns wait until llmuxd_wake or
 * llmuxd_disconnect. It is "forbidden" except to root and the daemon's uid. `resident_bytes` may be NULL. */
int llmuxd_sleep(llmuxd *client, bool hold, uint64_t *resident_bytes, llmuxd_error *error);
/* Ends a hold, and returns once the model is loaded. NULL is the default model. */
int llmuxd_wake(llmuxd *client, const char *model, llmuxd_error *error);

/* Embeddings and collections. These wait too, and each result may be freed whatever the outcome.
 * `texts` ends with NULL. A long list goes in several requests, as does that of a put without `replace`. */
int llmuxd_embed(llmuxd *client, const char *const *texts, const llmuxd_text_options *options,
                 llmuxd_vectors *vectors, llmuxd_error *error);
void llmuxd_vectors_free(llmuxd_vectors *vectors);
/* Creates the collection if need be. `stored` may be NULL. */
int llmuxd_put(llmuxd *client, const char *collection, const llmuxd_item *items, size_t num_items,
               const llmuxd_text_options *options, llmuxd_stored *stored, llmuxd_error *error);
int llmuxd_classify(llmuxd *client, const char *collection, const char *text,
                    const llmuxd_text_options *options, llmuxd_classification *classification,
                    llmuxd_error *error);
void llmuxd_classification_free(llmuxd_classification *classification);
int llmuxd_search(llmuxd *client, const char *collection, const char *text,
                  const llmuxd_text_options *options, llmuxd_hit_list *list, llmuxd_error *error);
void llmuxd_hit_list_free(llmuxd_hit_list *list);
/* `ids` ends with NULL; NULL in its place erases the collection. `count` may be NULL. */
int llmuxd_remove(llmuxd *client, const char *collection, const char *const *ids, size_t *count,
                  llmuxd_error *error);
int llmuxd_collections(llmuxd *client, llmuxd_collection_list *list, llmuxd_error *error);
void llmuxd_collection_list_free(llmuxd_collection_list *list);

/* These only send. The session's running and waiting turns then finish as "aborted". */
int llmuxd_abort(llmuxd *client, uint64_t session, llmuxd_error *error);
/* The history keeps the latest turn's text and the first keep_bytes of its reply, even if it has finished. */
int llmuxd_abort_keeping(llmuxd *client, uint64_t session, size_t keep_bytes, llmuxd_error *error);

/* For an app's own event loop: start turns, and call llmuxd_dispatch whenever llmuxd_fd is readable.
 * After a start that gave 0, on_done is called exactly once, with options->user and either a result or an
 * error. Both are valid only during the call. */
typedef void (*llmuxd_on_reply)(const llmuxd_reply *reply, const llmuxd_error *error, void *user);
typedef void (*llmuxd_on_choice)(const llmuxd_choice *choice, const llmuxd_error *error, void *user);
typedef void (*llmuxd_on_classification)(const llmuxd_classification *classification,
                                         const llmuxd_error *error, void *user);
typedef void (*llmuxd_on_hits)(const llmuxd_hit_list *list, const llmuxd_error *error, void *user);

int llmuxd_chat_start(llmuxd *client, uint64_t session, const char *text, const llmuxd_turn_options *options,
                      llmuxd_on_reply on_done, llmuxd_error *error);
int llmuxd_choose_start(llmuxd *client, uint64_t session, const char *text, const char *const *choices,
                        const llmuxd_turn_options *options, llmuxd_on_choice on_done, llmuxd_error *error);
int llmuxd_classify_start(llmuxd *client, const char *collection, const char *text,
                          const llmuxd_text_options *options, llmuxd_on_classification on_done,
                          llmuxd_error *error);
int llmuxd_search_start(llmuxd *client, const char *collection, const char *text,
                        const llmuxd_text_options *options, llmuxd_on_hits on_done, llmuxd_error *error);
/* For these two, on_done gets a NULL error on success, and may itself be NULL. */
typedef void (*llmuxd_on_done)(const llmuxd_error *error, void *user);
int llmuxd_sleep_start(llmuxd *client, bool hold, llmuxd_on_done on_done, void *user, llmuxd_error *error);
int llmuxd_wake_start(llmuxd *client, const char *model, llmuxd_on_done on_done, void *user,
                      llmuxd_error *error);
int llmuxd_fd(const llmuxd *client);
/* Runs the callbacks for what has arrived, without waiting. Fails once the connection is lost. */
int llmuxd_dispatch(llmuxd *client, llmuxd_error *error);

#ifdef __cplusplus
}
#endif

#endif
