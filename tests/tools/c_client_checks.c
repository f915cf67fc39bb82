/* Scenarios for test_c_client.py: c_client_checks NAME [ARGUMENT]. The socket is LLMUXD_SOCKET. */
#include "internal.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#define CHECK(condition)                                                                                     \
    ((condition)                                                                                             \
         ? (void)0                                                                                           \
         : (fprintf(stderr, "line %d: %s (%s: %s)\n", __LINE__, #condition, error.code, error.message),      \
            exit(1)))
#define FAILS(call, expected) CHECK((call) == -1 && !strcmp(error.code, expected))
#define CAPITAL "What is the capital of France?"
#define ENDLESS .grammar = "root ::= [0-9]{1900}", .max_tokens = 1500

static llmuxd *client;
static uint64_t session;
static llmuxd_error error;
static llmuxd_reply reply;
static const char *argument;
static const char *const cities[] = {"Banana", "Paris", NULL};

typedef struct {
    char text[4096];
    char outcome[32];
    int num_pieces, num_ends;
} transcript;

static void collect(const char *text, size_t size, void *user) {
    transcript *heard = user;
    CHECK(strlen(text) == size && !heard->num_ends);
    strncat(heard->text, text, sizeof heard->text - strlen(heard->text) - 1);
    heard->num_pieces++;
}

static void note_reply(const llmuxd_reply *whole, const llmuxd_error *failure, void *user) {
    transcript *heard = user;
    CHECK(!whole != !failure && (failure || !strcmp(whole->text, heard->text)));
    strcpy(heard->outcome, failure ? failure->code : whole->finish);
    heard->num_ends++;
    if (!failure) FAILS(llmuxd_reset(client, session, &error), "invalid_request");
}

static void note_choice(const llmuxd_choice *choice, const llmuxd_error *failure, void *user) {
    CHECK(!failure);
    *(int *)user = choice->index;
}

static int pump(void) {
    struct pollfd target = {.fd = llmuxd_fd(client), .events = POLLIN};
    CHECK(poll(&target, 1, 120000) == 1);
    return llmuxd_dispatch(client, &error);
}

static void chat_and_choose(void) {
    transcript heard = {0};
    const char *const stop[] = {" is", NULL};
    llmuxd_turn_options options = {.on_token = collect,
                                   .user = &heard,
                                   .max_tokens = 20,
                                   .top_k = 5,
                                   .seed = 1,
                                   .top_p = 0.9,
                                   .min_p = 0.1,
                                   .repeat_penalty = 1.01,
                                   .timeout_ms = 120000,
                                   .priority = "interactive"};
    llmuxd_choice choice;
    CHECK(!llmuxd_choose(client, session, CAPITAL, cities, NULL, &choice, &error));
    CHECK(choice.index == 1 && choice.probabilities[0] + choice.probabilities[1] > 0.999);
    CHECK(!llmuxd_chat(client, session, CAPITAL, &options, &reply, &error));
    CHECK(strstr(reply.text, "Paris") && !strcmp(reply.text, heard.text) && reply.size == strlen(reply.text));
    CHECK(heard.num_pieces > 1 && reply.prompt_tokens > 8 && reply.completion_tokens > 1 &&
          reply.total_ms > 0);
    llmuxd_reply_free(&reply);
    CHECK(!llmuxd_reset(client, session, &error) && !llmuxd_append(client, session, "user", CAPITAL, &error));
    CHECK(!llmuxd_chat(client, session, NULL, &(llmuxd_turn_options){.stop = stop}, &reply, &error));
    CHECK(!strstr(reply.text, " is") && !strcmp(reply.finish, "stop"));
}

static void losses_are_told(void) {
    uint32_t dropped = 0, total = 0;
    llmuxd_turn_options options = {.json_schema = "{\"type\": \"integer\", \"minimum\": 1000000}",
                                   .frequency_penalty = 0.1,
                                   .presence_penalty = 0.1,
                                   .single_call = true};
    CHECK(!llmuxd_chat(client, session, "What is 2 + 2?", &options, &reply, &error));
    CHECK(!strcmp(reply.text, "1000000") && !strcmp(reply.adjusted, "[\"\"]"));
    llmuxd_reply_free(&reply);
    options = (llmuxd_turn_options){.tool_name = "absent"};
    FAILS(llmuxd_chat(client, session, "Hi", &options, &reply, &error), "invalid_request");
    CHECK(strstr(error.message, "only with tools"));
    CHECK(!llmuxd_open(client, &(llmuxd_session_options){.window = 64}, &session, NULL, &error));
    for (int i = 0; i < 8; i++, total += dropped)
        CHECK(!llmuxd_append_counting(client, session, "user", CAPITAL, &dropped, &error));
    CHECK(total > 0 && total < 8);
}

static void *abort_elsewhere(void *unused) {
    (void)unused;
    return llmuxd_abort_keeping(client, session, 1, NULL) ? client : NULL;
}

static void interrupt(const char *text, size_t size, void *user) {
    static pthread_t *started;
    (void)text, (void)size;
    if (!started) CHECK(!pthread_create(started = user, NULL, abort_elsewhere, NULL));
}

static void barge_in(void) {
    pthread_t thread;
    void *failed;
    bool resumed;
    llmuxd_session_options named = {.name = argument};
    llmuxd_turn_options options = {ENDLESS, .on_token = interrupt, .user = &thread};
    CHECK(!llmuxd_open(client, &named, &session, &resumed, &error) && !resumed);
    CHECK(!llmuxd_chat(client, session, "Go on.", &options, &reply, &error) &&
          !strcmp(reply.finish, "aborted"));
    CHECK(!pthread_join(thread, &failed) && !failed);
    CHECK(!llmuxd_open(client, &named, &session, &resumed, &error) && resumed);
    printf("%llu %c", (unsigned long long)session, reply.text[0]);
}

static void event_loop(void) {
    transcript endless = {0}, brief = {0}, cut_off = {0};
    uint64_t other;
    int index = -2;
    llmuxd_turn_options options = {ENDLESS, .on_token = collect, .user = &endless};
    llmuxd_turn_options short_options = {.max_tokens = 4, .on_token = collect, .user = &brief};
    CHECK(!llmuxd_chat_start(client, session, "Go on.", &options, note_reply, &error));
    CHECK(!llmuxd_open(client, NULL, &other, NULL, &error));
    CHECK(!llmuxd_choose_start(client, other, CAPITAL, cities, &(llmuxd_turn_options){.user = &index},
                               note_choice, &error));
    CHECK(!llmuxd_chat_start(client, other, CAPITAL, &short_options, note_reply, &error));
    while (!brief.num_ends) CHECK(!pump());
    CHECK(index == 1 && brief.num_pieces && !endless.num_ends && !llmuxd_abort(client, session, &error));
    while (!endless.num_ends) CHECK(!pump());
    CHECK(!strcmp(endless.outcome, "aborted") && !llmuxd_dispatch(client, &error));
    options.user = &cut_off;
    CHECK(!llmuxd_chat_start(client, session, "Go on.", &options, note_reply, &error));
    llmuxd_disconnect(client);
    client = NULL;
    CHECK(cut_off.num_ends == 1 && !strcmp(cut_off.outcome, "disconnected"));
}

static void errors(void) {
    size_t size = 1 << 20;
    char *text = memset(calloc(size + 1, 1), 'x', size);
    FAILS(llmuxd_chat(client, session, text, NULL, &reply, &error), "too_large");
    CHECK(error.limit == size && error.asked > size && !reply.text);
    text[size / 2] = '\0';
    CHECK(llmuxd_chat(client, session, text, NULL, &reply, &error) && error.limit && error.limit < size / 2);
    free(text);
    FAILS(llmuxd_chat(client, session, "caf\xe9", NULL, &reply, &error), "invalid_request");
    FAILS(llmuxd_chat(client, session, "hi", &(llmuxd_turn_options){.json_schema = "{"}, &reply, &error),
          "invalid_request");
    CHECK(strstr(error.message, "json_schema"));
    FAILS(llmuxd_close(client, session + (UINT64_C(1) << 32), &error), "not_found");
    CHECK(!llmuxd_close(client, session, NULL) && llmuxd_close(client, session, NULL));
}

static void lost_daemon(void) {
    transcript heard = {0};
    llmuxd_turn_options options = {ENDLESS, .on_token = collect, .user = &heard};
    signal(SIGPIPE, SIG_DFL);
    CHECK(!llmuxd_chat_start(client, session, "Go on.", &options, note_reply, &error));
    while (!heard.num_pieces) CHECK(!pump() && !heard.num_ends);
    CHECK(!kill(atoi(argument), SIGKILL));
    while (!pump()) continue;
    CHECK(heard.num_ends == 1 && !strcmp(heard.outcome, "disconnected"));
    FAILS(llmuxd_abort(client, session, &error), "disconnected");
    FAILS(llmuxd_chat(client, session, "hi", NULL, &reply, &error), "disconnected");
}

static void tools(void) {
    llmuxd_turn_options options = {.tool_choice = "required"};
    CHECK(!llmuxd_open(client, &(llmuxd_session_options){.tools = argument}, &session, NULL, &error));
    CHECK(!llmuxd_chat(client, session, "What is the weather in Oslo?", &options, &reply, &error));
    CHECK(!strcmp(reply.finish, "tool_calls") && reply.num_tool_calls);
    printf("%s %s", reply.tool_calls[0].name, reply.tool_calls[0].arguments);
}

static void note_done(const llmuxd_error *failure, void *user) {
    strcpy(user, failure ? failure->code : "done");
}

/* Prints the models that are loaded after a wake of the one with the alias `argument`. */
static void models_and_sleep(void) {
    llmuxd_model_list list;
    uint64_t resident_bytes = 0;
    char slept[32] = "", refused[32] = "", woken[32] = "";
    FAILS(llmuxd_open(client, &(llmuxd_session_options){.model = "absent"}, &session, NULL, &error),
          "not_found");
    CHECK(!llmuxd_open(client, &(llmuxd_session_options){.model = argument}, &session, NULL, &error));
    CHECK(!llmuxd_sleep(client, true, &resident_bytes, &error) && resident_bytes);
    FAILS(llmuxd_chat(client, session, "hi", &(llmuxd_turn_options){.timeout_ms = 50}, &reply, &error),
          "timeout");
    CHECK(!llmuxd_wake(client, NULL, &error));
    CHECK(!llmuxd_chat(client, session, "hi", &(llmuxd_turn_options){.max_tokens = 2}, &reply, &error));

    CHECK(!llmuxd_sleep_start(client, false, note_done, slept, &error));
    while (!slept[0]) CHECK(!pump());
    CHECK(!llmuxd_wake_start(client, "absent", note_done, refused, &error));
    CHECK(!llmuxd_wake_start(client, argument, NULL, NULL, &error));
    CHECK(!llmuxd_wake_start(client, argument, note_done, woken, &error));
    while (!woken[0]) CHECK(!pump());
    CHECK(!strcmp(slept, "done") && !strcmp(refused, "not_found") && !strcmp(woken, "done"));

    CHECK(!llmuxd_models(client, &list, &error) && list.num_models == 2);
    for (const llmuxd_model *model = list.models; model < list.models + 2; model++) {
        CHECK(model->bytes && !strcmp(model->kind, "chat") && model->is_default != model->loaded);
        CHECK(model->readable);
        if (model->loaded) printf("%s %s", model->name, model->aliases[0]);
    }
    llmuxd_model_list_free(&list);
}

/* Prints each argument after a trip through msgpack, or "bad". Needs no daemon. */
static void convert_json(char **texts) {
    for (; *texts; texts++) {
        lx_params params;
        msgpack_unpacked value;
        size_t after_key = 2;
        char *json = NULL;
        lx_params_init(&params);
        lx_put_json(&params, "k", *texts);
        msgpack_unpacked_init(&value);
        if (!params.error.code[0]) {
            CHECK(msgpack_unpack_next(&value, params.bytes.data, params.bytes.size, &after_key) > 0);
            CHECK(after_key == params.bytes.size && (json = lx_to_json(value.data)));
        }
        puts(json ? json : "bad");
        free(json);
        msgpack_unpacked_destroy(&value);
        msgpack_sbuffer_destroy(&params.bytes);
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"chat_and_choose", chat_and_choose},
                     {"losses_are_told", losses_are_told},
                     {"barge_in", barge_in},
                     {"event_loop", event_loop},
                     {"errors", errors},
                     {"lost_daemon", lost_daemon},
                     {"tools", tools},
                     {"models_and_sleep", models_and_sleep},
                     {NULL, NULL}};
    size_t chosen = 0;
    CHECK(argc > 1);
    if (!strcmp(argv[1], "json")) return convert_json(argv + 2), 0;
    argument = argv[2];
    CHECK(client = llmuxd_connect(NULL, 50, &error));
    CHECK(!llmuxd_open(client, &(llmuxd_session_options){.system = "Be brief."}, &session, NULL, &error));
    while (strcmp(scenarios[chosen].name, argv[1])) CHECK(scenarios[++chosen].name);
    scenarios[chosen].run();
    llmuxd_reply_free(&reply);
    llmuxd_disconnect(client);
    return 0;
}
