/* turn_timer SOCKET SYSTEM TEXT ROUNDS: prints the milliseconds of each one-token turn in a new session. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "llmuxd.h"

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static int fail(const llmuxd_error *error) {
    fprintf(stderr, "%s: %s\n", error->code, error->message);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    llmuxd_error error;
    llmuxd *client = llmuxd_connect(argv[1], 1000, &error);
    if (!client) return fail(&error);
    const llmuxd_session_options opening = {.system = argv[2]};
    const llmuxd_turn_options options = {.max_tokens = 1};
    for (int round = atoi(argv[4]); round > 0; round--) {
        uint64_t session;
        llmuxd_reply reply;
        double started = now_ms();
        if (llmuxd_open(client, &opening, &session, NULL, &error) ||
            llmuxd_chat(client, session, argv[3], &options, &reply, &error) ||
            llmuxd_close(client, session, &error))
            return fail(&error);
        printf("%f\n", now_ms() - started);
        llmuxd_reply_free(&reply);
    }
    llmuxd_disconnect(client);
    return 0;
}
