/* Sends a long list as several requests, each within the daemon's limits. */
#include "internal.h"

/* The most that `embed` takes. It also keeps a put far below a request's limit on values. */
#define MAX_BATCH 256
/* A request's id, its method's name and the headers around its parameters. */
#define ENVELOPE_BYTES 32

int lx_run_batches(llmuxd *client, const lx_batches *job, llmuxd_error *error) {
    int64_t deadline_ms = lx_now_ms() + job->options->timeout_ms;
    size_t start = 0, most = job->is_whole ? job->length : MAX_BATCH;
    do {
        lx_params params;
        lx_call call = lx_begin(client, &params);
        size_t count = job->length - start < most ? job->length - start : most;
        int64_t left_ms = deadline_ms - lx_now_ms();
        lx_put_text(&params, "name", job->name);
        lx_put_text(&params, "model", job->options->model);
        lx_put_text(&params, "priority", job->options->priority);
        if (job->options->timeout_ms) lx_put_integer(&params, "timeout_ms", left_ms > 0 ? left_ms : 1);
        job->pack(&params, job, start, count);
        if (!job->is_whole && count > 1 && params.bytes.size + ENVELOPE_BYTES > lx_message_limit(client)) {
            msgpack_sbuffer_destroy(&params.bytes);
            most = count / 2;
            continue;
        }
        if (lx_run(client, call, job->method, &params, job->read, job->target, error)) {
            if (error) error->index += start;
            return -1;
        }
        start += count;
        most = 2 * most < MAX_BATCH ? 2 * most : MAX_BATCH;
    } while (start < job->length);
    return 0;
}
