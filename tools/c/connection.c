/* One connection: sends requests, and hands what arrives to the calls that wait for it. */
#include "internal.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define READ_BYTES 16384
#define MAX_RESPONSE_BYTES (16u << 20)
#define REMEMBERED_SESSIONS 256

enum { REQUEST, RESPONSE, NOTIFICATION };

struct llmuxd {
    int fd;
    uint64_t message_limit;
    msgpack_unpacker unpacker;
    lx_call *calls;
    bool in_callback;
    llmuxd_error failure; /* why the connection is over, once its code is set */

    pthread_mutex_t lock; /* held for each send, and for the fields below */
    uint32_t last_id;
    struct {
        uint64_t session;
        uint32_t tag;
    } latest_turns[REMEMBERED_SESSIONS];
};

lx_call lx_begin(llmuxd *client, lx_params *params) {
    lx_params_init(params);
    pthread_mutex_lock(&client->lock);
    uint32_t id = client->last_id = client->last_id % INT32_MAX + 1;
    pthread_mutex_unlock(&client->lock);
    return (lx_call){.id = id};
}

/* The session's own slot, or else the one whose turn is the oldest. */
static size_t slot_for(const llmuxd *client, uint64_t session) {
    size_t oldest = 0;
    for (size_t i = 0; i < REMEMBERED_SESSIONS; i++) {
        if (client->latest_turns[i].session == session) return i;
        if (client->latest_turns[i].tag < client->latest_turns[oldest].tag) oldest = i;
    }
    return oldest;
}

void lx_remember_turn(llmuxd *client, uint64_t session, uint32_t tag) {
    pthread_mutex_lock(&client->lock);
    size_t slot = slot_for(client, session);
    client->latest_turns[slot].session = session;
    client->latest_turns[slot].tag = tag;
    pthread_mutex_unlock(&client->lock);
}

uint32_t lx_latest_turn(llmuxd *client, uint64_t session) {
    pthread_mutex_lock(&client->lock);
    size_t slot = slot_for(client, session);
    uint32_t tag = client->latest_turns[slot].session == session ? client->latest_turns[slot].tag : 0;
    pthread_mutex_unlock(&client->lock);
    return tag;
}

uint64_t lx_message_limit(const llmuxd *client) { return client->message_limit; }

static void wait_for(const llmuxd *client, short events, int timeout_ms) {
    struct pollfd target = {.fd = client->fd, .events = events};
    poll(&target, 1, timeout_ms);
}

static int lost(llmuxd_error *error) {
    return lx_fail(error, "disconnected", "the connection to llmuxd was lost");
}

static int send_all(llmuxd *client, const char *bytes, size_t size, llmuxd_error *error) {
    int status = 0;
    pthread_mutex_lock(&client->lock);
    while (size && !status) {
        ssize_t sent = send(client->fd, bytes, size, MSG_NOSIGNAL);
        if (sent >= 0) bytes += sent, size -= (size_t)sent;
        else if (errno == EAGAIN || errno == EINTR) wait_for(client, POLLOUT, -1);
        else status = lost(error);
    }
    pthread_mutex_unlock(&client->lock);
    return status;
}

int lx_send(llmuxd *client, uint32_t id, const char *method, lx_params *params, llmuxd_error *error) {
    lx_params message;
    lx_params_init(&message);
    message.error = params->error;
    msgpack_pack_array(&message.packer, 4);
    msgpack_pack_int(&message.packer, REQUEST);
    msgpack_pack_uint32(&message.packer, id);
    lx_pack_text(&message.packer, method, strlen(method));
    msgpack_pack_array(&message.packer, 1);
    msgpack_pack_map(&message.packer, params->num_fields);
    size_t size = message.bytes.size + params->bytes.size;
    /* The daemon would hang up on it, and the connection's sessions would be lost. */
    if (size > client->message_limit && !message.error.code[0]) {
        lx_fail(&message.error, "too_large", "a message of %zu bytes is over the daemon's limit", size);
        message.error.asked = size;
        message.error.limit = client->message_limit;
    }
    message.packer.callback(&message, params->bytes.data, params->bytes.size);
    int status = message.error.code[0] ? lx_report(error, &message.error)
                                       : send_all(client, message.bytes.data, size, error);
    msgpack_sbuffer_destroy(&message.bytes);
    msgpack_sbuffer_destroy(&params->bytes);
    return status;
}

int lx_start(llmuxd *client, lx_call call, const char *method, lx_params *params, llmuxd_error *error) {
    lx_call *kept = malloc(sizeof *kept);
    if (!kept) lx_fail(&params->error, "out_of_memory", "no memory for the request");
    if (client->failure.code[0]) params->error = client->failure;
    if (lx_send(client, call.id, method, params, error) || !kept) {
        free(kept);
        return -1;
    }
    *kept = call;
    kept->next = client->calls;
    client->calls = kept;
    return 0;
}

static lx_call **find_call(llmuxd *client, uint64_t id) {
    lx_call **link = &client->calls;
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

static void end_call(lx_call **link, msgpack_object result, const llmuxd_error *error) {
    lx_call *call = *link;
    *link = call->next;
    call->finish(call, result, error);
    free(call);
}

static void end_all_calls(llmuxd *client) {
    msgpack_object nil = {.type = MSGPACK_OBJECT_NIL};
    shutdown(client->fd, SHUT_RDWR);
    client->in_callback = true;
    while (client->calls) end_call(&client->calls, nil, &client->failure);
    client->in_callback = false;
}

static void read_error(llmuxd_error *error, msgpack_object code, msgpack_object message,
                       msgpack_object details) {
    lx_fail(error, "internal", "an error without a code");
    if (lx_text(code).size) lx_copy(error->code, sizeof error->code, code);
    lx_copy(error->message, sizeof error->message, message);
    error->retry_after_ms = (uint64_t)lx_real(lx_field(details, "retry_after_ms"));
    error->asked = lx_integer(lx_field(details, "asked"));
    error->free = lx_integer(lx_field(details, "free"));
    error->limit = lx_integer(lx_field(details, "limit"));
    error->session = lx_integer(lx_field(details, "session"));
    error->index = lx_integer(lx_field(details, "index"));
}

static void handle_response(llmuxd *client, msgpack_object message) {
    llmuxd_error error;
    lx_call **link = find_call(client, lx_integer(lx_item(message, 1)));
    msgpack_object refusal = lx_item(message, 2);
    bool refused = refusal.type != MSGPACK_OBJECT_NIL;
    if (refused) read_error(&error, lx_item(refusal, 0), lx_item(refusal, 1), lx_item(refusal, 2));
    /* Nothing waits for the answer to an abort. */
    if (*link) end_call(link, lx_item(message, 3), refused ? &error : NULL);
}

static void handle_notification(llmuxd *client, msgpack_object event, msgpack_object fields) {
    lx_call *call = *find_call(client, lx_integer(lx_field(fields, "stream")));
    if (lx_is(event, "error")) {
        read_error(&client->failure, lx_field(fields, "code"), lx_field(fields, "message"), fields);
    } else if (lx_is(event, "token") && call && call->on_token) {
        msgpack_object piece = lx_field(fields, "text");
        char *text = lx_duplicate(piece);
        if (text) call->on_token(text, lx_text(piece).size, call->user);
        else lx_fail(&client->failure, "out_of_memory", "no memory for the reply");
        free(text);
    }
}

/* Leaves no whole message behind: the app's poll would not report it. */
static void handle_messages(llmuxd *client) {
    msgpack_unpacked next;
    msgpack_unpack_return status = MSGPACK_UNPACK_SUCCESS;
    msgpack_unpacked_init(&next);
    client->in_callback = true;
    while (!client->failure.code[0] &&
           (status = msgpack_unpacker_next(&client->unpacker, &next)) == MSGPACK_UNPACK_SUCCESS) {
        uint64_t kind = lx_integer(lx_item(next.data, 0));
        if (kind == RESPONSE) handle_response(client, next.data);
        else if (kind == NOTIFICATION)
            handle_notification(client, lx_item(next.data, 1), lx_item(lx_item(next.data, 2), 0));
        else lx_fail(&client->failure, "disconnected", "the other end does not speak like llmuxd");
    }
    client->in_callback = false;
    msgpack_unpacked_destroy(&next);
    if (status < 0 || msgpack_unpacker_message_size(&client->unpacker) > MAX_RESPONSE_BYTES)
        lx_fail(&client->failure, "disconnected", "a message from the daemon cannot be read");
}

static void receive(llmuxd *client) {
    if (!msgpack_unpacker_reserve_buffer(&client->unpacker, READ_BYTES)) {
        lx_fail(&client->failure, "out_of_memory", "no memory for the reply");
        return;
    }
    ssize_t size = recv(client->fd, msgpack_unpacker_buffer(&client->unpacker), READ_BYTES, 0);
    if (size > 0) {
        msgpack_unpacker_buffer_consumed(&client->unpacker, (size_t)size);
        handle_messages(client);
    } else if (!size || (errno != EAGAIN && errno != EINTR)) {
        lost(&client->failure);
    }
}

static int refuse_in_callback(llmuxd_error *error) {
    return lx_fail(error, "invalid_request",
                   "a callback may start and abort turns, but not wait or dispatch");
}

int llmuxd_dispatch(llmuxd *client, llmuxd_error *error) {
    if (client->in_callback) return refuse_in_callback(error);
    if (!client->failure.code[0]) receive(client);
    if (!client->failure.code[0]) return 0;
    end_all_calls(client);
    return lx_report(error, &client->failure);
}

static void finish_waiting(const lx_call *call, msgpack_object result, const llmuxd_error *error) {
    lx_waiter *waiter = call->waiter;
    waiter->done = true;
    if (error) waiter->status = lx_report(waiter->error, error);
    else if (waiter->read) waiter->status = waiter->read(result, waiter->target, waiter->error);
}

int lx_run(llmuxd *client, lx_call call, const char *method, lx_params *params, lx_reader read, void *target,
           llmuxd_error *error) {
    lx_waiter waiter = {.read = read, .target = target, .error = error};
    call.waiter = &waiter;
    call.finish = finish_waiting;
    if (client->in_callback) refuse_in_callback(&params->error);
    if (lx_start(client, call, method, params, error)) return -1;
    while (!waiter.done) {
        int64_t left_ms = call.deadline_ms ? call.deadline_ms - lx_now_ms() : -1;
        if (call.deadline_ms && left_ms < 0)
            lx_fail(&client->failure, "disconnected",
                    "llmuxd did not answer in time; it may still be starting");
        else wait_for(client, POLLIN, (int)left_ms);
        llmuxd_dispatch(client, NULL);
    }
    return waiter.status;
}

static int read_message_limit(msgpack_object hello, void *limit, llmuxd_error *error) {
    *(uint64_t *)limit = lx_integer(lx_field(lx_field(hello, "limits"), "message_bytes"));
    return *(uint64_t *)limit ? 0
                              : lx_fail(error, "disconnected", "the other end does not speak like llmuxd");
}

static int greet(llmuxd *client, int64_t deadline_ms, llmuxd_error *error) {
    lx_params params;
    /* A daemon that is up gets time to answer even when the app would not wait for one to start. */
    int64_t soonest_ms = lx_now_ms() + 1000;
    lx_call call = lx_begin(client, &params);
    call.deadline_ms = deadline_ms > soonest_ms ? deadline_ms : soonest_ms;
    if (!lx_run(client, call, "hello", &params, read_message_limit, &client->message_limit, error)) return 0;
    /* A daemon with no room says why and hangs up, perhaps before the greeting could be sent. */
    llmuxd_dispatch(client, error);
    return -1;
}

llmuxd *llmuxd_connect(const char *path, int timeout_ms, llmuxd_error *error) {
    int64_t deadline_ms = lx_now_ms() + timeout_ms;
    int fd = lx_dial(path, deadline_ms, error);
    if (fd < 0) return NULL;
    llmuxd *client = calloc(1, sizeof *client);
    if (!client || !msgpack_unpacker_init(&client->unpacker, 2 * READ_BYTES)) {
        lx_fail(error, "out_of_memory", "no memory for the connection");
        free(client);
        close(fd);
        return NULL;
    }
    client->fd = fd;
    client->message_limit = UINT64_MAX;
    /* Clients that share a named session name their turns by tag, so they should not count in step. */
    client->last_id = ((uint32_t)getpid() * 2654435761u + (uint32_t)lx_now_ms()) >> 2;
    pthread_mutex_init(&client->lock, NULL);
    if (!greet(client, deadline_ms, error)) return client;
    llmuxd_disconnect(client);
    return NULL;
}

void llmuxd_disconnect(llmuxd *client) {
    if (!client) return;
    lx_fail(&client->failure, "disconnected", "the client is closed");
    end_all_calls(client);
    close(client->fd);
    msgpack_unpacker_destroy(&client->unpacker);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

int llmuxd_fd(const llmuxd *client) { return client->fd; }
