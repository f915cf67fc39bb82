/* Scenarios for test_c_client.py: c_client_checks NAME [ARGUMENT]. The socket is LLMUXD_SOCKET. */
#include "internal.h"

#include <math.h>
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
    CHECK(reply.confidence == LLMUXD_NO_CONFIDENCE);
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
    CHECK(reply.confidence >= 0 && reply.confidence <= 1);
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

/* `argument` has get_weather and get_time. Prints the tools that two subsets lead to. */
static void examples_and_calls(void) {
    llmuxd_opened opened, bare;
    llmuxd_tool_call call = {"get_weather", "{"};
    llmuxd_session_options options = {.system = "Be brief.",
                                      .tools = argument,
                                      .examples =
                                          "[{\"role\": \"user\", \"text\": \"My cat is called Pixel.\"},"
                                          " {\"role\": \"assistant\", \"text\": \"Noted.\"}]"};
    llmuxd_turn_options turn = {.tool_choice = "none", .max_tokens = 24};
    CHECK(!llmuxd_open_counting(client, &options, &opened, &error) && !opened.resumed);
    CHECK(opened.tool_tokens && opened.system_tokens > opened.tool_tokens);
    session = opened.session;
    options.examples = NULL;
    CHECK(!llmuxd_open_counting(client, &options, &bare, &error));
    CHECK(bare.system_tokens < opened.system_tokens);

    CHECK(!llmuxd_append(client, session, "user", "What is the weather in Oslo?", &error));
    FAILS(llmuxd_append_calls(client, session, NULL, &call, 1, NULL, &error), "invalid_request");
    call.arguments = "{\"city\": \"Oslo\"}";
    CHECK(!llmuxd_append_calls(client, session, NULL, &call, 1, NULL, &error));
    CHECK(!llmuxd_append(client, session, "tool", "{\"celsius\": 17}", &error));
    CHECK(!llmuxd_chat(client, session, NULL, &turn, &reply, &error) && strstr(reply.text, "17"));

    for (int i = 0; i < 2; i++) {
        const char *const names[] = {i ? "get_time" : "get_weather", NULL};
        turn = (llmuxd_turn_options){.tool_names = names, .tool_choice = i ? "required" : NULL};
        llmuxd_reply_free(&reply);
        CHECK(!llmuxd_open(client, &(llmuxd_session_options){.tools = argument}, &session, NULL, &error));
        CHECK(!llmuxd_chat(client, session, "What is the weather in Rome?", &turn, &reply, &error));
        CHECK(reply.num_tool_calls && reply.confidence >= 0);
        printf("%s ", reply.tool_calls[0].name);
    }
}

static double cosine(const llmuxd_vectors *vectors, size_t first, size_t second) {
    double sum = 0;
    for (size_t i = 0, size = vectors->dimensions; i < size; i++)
        sum += vectors->values[first * size + i] * vectors->values[second * size + i];
    return sum;
}

static void embeddings(void) {
    enum { MANY = 300 };
    static char padded[5000] = "rain", endless[2000];
    const char *texts[MANY + 1] = {"a small cat", "a kitten", "the tax return"};
    llmuxd_text_options options = {.model = "minilm", .priority = "interactive", .timeout_ms = 120000};
    llmuxd_vectors vectors;
    CHECK(!llmuxd_embed(client, texts + MANY, NULL, &vectors, &error) && !vectors.num_vectors);
    /* More texts than one request takes, and then more bytes. */
    memset(padded + 4, ' ', sizeof padded - 5);
    for (size_t i = 3; i < MANY; i++) texts[i] = padded;
    texts[MANY - 1] = texts[0];
    CHECK(!llmuxd_embed(client, texts, &options, &vectors, &error));
    CHECK(vectors.num_vectors == MANY && vectors.dimensions == 384 && vectors.prompt_tokens > 3 * MANY);
    CHECK(fabs(cosine(&vectors, 0, MANY - 1) - 1) < 0.01 && cosine(&vectors, 0, 1) > cosine(&vectors, 0, 2));
    llmuxd_vectors_free(&vectors);
    for (size_t i = 0; i < sizeof endless - 1; i++) endless[i] = "a "[i % 2];
    texts[MANY - 2] = endless;
    FAILS(llmuxd_embed(client, texts, NULL, &vectors, &error), "too_large");
    CHECK(error.index == MANY - 2 && error.asked > error.limit && !vectors.values);
}

static void note_label(const llmuxd_classification *found, const llmuxd_error *failure, void *user) {
    strcpy(user, failure ? failure->code : found->label);
}

static void note_best_hit(const llmuxd_hit_list *list, const llmuxd_error *failure, void *user) {
    strcpy(user, failure ? failure->code : list->hits[0].id);
}

static void collections(void) {
    const llmuxd_item items[] = {
        {"turn on the lamp", "light", "lamp"},  {"switch the lights off", "light", NULL},
        {"dim the lights", "light", NULL},      {"play some jazz", "music", NULL},
        {"put on a song", "music", NULL},       {"play my playlist", "music", NULL},
        {"thanks, that is all", NULL, "thanks"}};
    llmuxd_stored stored;
    llmuxd_classification found;
    llmuxd_hit_list hits;
    llmuxd_collection_list list;
    char label[32] = "", id[32] = "", refused[32] = "";
    CHECK(!llmuxd_put(client, "c", items, 7, NULL, &stored, &error) && stored.count == 7 &&
          stored.embedded == 7);
    CHECK(!llmuxd_put(client, "c", items, 2, NULL, &stored, &error) && stored.count == 7 && !stored.embedded);
    FAILS(llmuxd_put(client, "c", &(llmuxd_item){0}, 1, NULL, NULL, &error), "invalid_request");

    CHECK(!llmuxd_classify(client, "c", "turn the lights on", NULL, &found, &error));
    CHECK(!strcmp(found.label, "light") && found.confidence >= found.threshold && found.num_labels == 2);
    CHECK(!strcmp(found.ranking[1].label, "music") && found.ranking[1].score < found.confidence);
    llmuxd_classification_free(&found);
    llmuxd_text_options strict = {.threshold = &(double){0.999}};
    CHECK(!llmuxd_classify(client, "c", "turn the lights on", &strict, &found, &error) && !found.label);
    llmuxd_classification_free(&found);
    CHECK(!llmuxd_search(client, "c", "thank you", &(llmuxd_text_options){.limit = 2}, &hits, &error));
    CHECK(hits.num_hits == 2 && !strcmp(hits.hits[0].text, items[6].text) && !hits.hits[0].label);
    CHECK(hits.hits[1].label && hits.hits[0].score > hits.hits[1].score);
    llmuxd_hit_list_free(&hits);

    CHECK(!llmuxd_classify_start(client, "c", "play a song", &(llmuxd_text_options){.user = label},
                                 note_label, &error));
    CHECK(!llmuxd_search_start(client, "c", "lamp on", &(llmuxd_text_options){.user = id}, note_best_hit,
                               &error));
    CHECK(!llmuxd_search_start(client, "absent", "lamp", &(llmuxd_text_options){.user = refused},
                               note_best_hit, &error));
    while (!label[0] || !id[0] || !refused[0]) CHECK(!pump());
    CHECK(!strcmp(label, "music") && !strcmp(id, "lamp") && !strcmp(refused, "not_found"));

    CHECK(!llmuxd_put(client, "c", items, 3, &(llmuxd_text_options){.replace = true}, NULL, &error));
    CHECK(!llmuxd_remove(client, "c", (const char *const[]){"lamp", NULL}, NULL, &error));
    CHECK(!llmuxd_collections(client, &list, &error) && list.num_collections == 1);
    CHECK(!strcmp(list.collections->name, "c") && strstr(list.collections->model, "MiniLM"));
    CHECK(list.collections->count == 2);
    llmuxd_collection_list_free(&list);
    CHECK(!llmuxd_remove(client, "c", NULL, NULL, &error));
    CHECK(!llmuxd_collections(client, &list, &error) && !list.num_collections);
}

/* Prints each model's problem. The adapter `argument` must change a reply. */
static void adapter_and_problems(void) {
    llmuxd_model_list list;
    llmuxd_reply plain;
    llmuxd_turn_options briefly = {.max_tokens = 12};
    llmuxd_session_options options = {.system = "Be brief.", .adapter = argument};
    CHECK(!llmuxd_chat(client, session, "hello", &briefly, &plain, &error));
    CHECK(!llmuxd_open(client, &options, &session, NULL, &error));
    CHECK(!llmuxd_chat(client, session, "hello", &briefly, &reply, &error) && strcmp(reply.text, plain.text));
    llmuxd_reply_free(&plain);
    CHECK(!llmuxd_models(client, &list, &error));
    for (const llmuxd_model *model = list.models; model < list.models + list.num_models; model++)
        if (model->problem) printf("%s: %s\n", model->name, model->problem);
    llmuxd_model_list_free(&list);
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
                     {"examples_and_calls", examples_and_calls},
                     {"embeddings", embeddings},
                     {"collections", collections},
                     {"adapter_and_problems", adapter_and_problems},
                     {NULL, NULL}};
    size_t chosen = 0;
    CHECK(argc > 1);
    if (!strcmp(argv[1], "json")) return convert_json(argv + 2), 0;
    argument = argv[2];
    CHECK(client = llmuxd_connect(NULL, 50, &error));
    while (strcmp(scenarios[chosen].name, argv[1])) CHECK(scenarios[++chosen].name);
    if (scenarios[chosen].run != embeddings && scenarios[chosen].run != collections)
        CHECK(!llmuxd_open(client, &(llmuxd_session_options){.system = "Be brief."}, &session, NULL, &error));
    scenarios[chosen].run();
    llmuxd_reply_free(&reply);
    llmuxd_disconnect(client);
    return 0;
}
