/* Finding and reaching a daemon that may still be starting. The places are those of protocol/address.py. */
#include "internal.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define SYSTEM_SOCKET "/run/llmuxd/llmuxd.sock"
#define RETRY_INTERVAL_MS 20

int64_t lx_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Gives a non-blocking descriptor, or a negated errno. */
static int attempt(const char *directory, const char *rest) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int size = snprintf(address.sun_path, sizeof address.sun_path, "%s%s", directory, rest);
    if (size >= (int)sizeof address.sun_path) return -ENAMETOOLONG;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) return -errno;
    if (!connect(fd, (struct sockaddr *)&address, sizeof address)) return fd;
    int cause = errno;
    close(fd);
    return -cause;
}

static int attempt_own_daemon(void) {
    char usual[32];
    const char *runtime = setting("XDG_RUNTIME_DIR"), *home = setting("HOME");
    snprintf(usual, sizeof usual, "/run/user/%lu", (unsigned long)geteuid());
    int fd = attempt(runtime ? runtime : usual, "/llmuxd/llmuxd.sock");
    return fd < 0 && home ? attempt(home, "/.llmuxd/llmuxd.sock") : fd;
}

int lx_dial(const char *path, int64_t deadline_ms, llmuxd_error *error) {
    if (!path) path = setting("LLMUXD_SOCKET");
    bool try_own = !path && geteuid() != 0;
    if (!path) path = SYSTEM_SOCKET;
    for (;;) {
        int fd = try_own ? attempt_own_daemon() : -1;
        if (fd >= 0 || (fd = attempt(path, "")) >= 0) return fd;
        if (fd == -ENAMETOOLONG)
            return lx_fail(error, "invalid_request",
                           "the socket path is too long; Linux allows 107 bytes: %s", path);
        if (fd == -EACCES)
            return lx_fail(error, "disconnected", "cannot connect to %s: only its owner and group may", path);
        if (fd != -ENOENT && fd != -ECONNREFUSED && fd != -EAGAIN)
            return lx_fail(error, "disconnected", "cannot connect to %s: %s", path, strerror(-fd));
        if (lx_now_ms() >= deadline_ms)
            return lx_fail(error, "disconnected", "no daemon is listening on %s; is llmuxd running?", path);
        poll(NULL, 0, RETRY_INTERVAL_MS);
    }
}
