/* Streams an answer, classifies the question, and turns a command into JSON.
 *
 *     make -C tools/c && tools/c/build/example "What is the capital of France?"
 */
#include <stdio.h>

#include "llmuxd.h"

static void print_piece(const char *text, size_t size, void *user) {
    fwrite(text, 1, size, user);
    fflush(user);
}

static int answer(llmuxd *client, uint64_t session, const char *question, llmuxd_error *error) {
    llmuxd_turn_options options = {.on_token = print_piece, .user = stdout, .max_tokens = 48};
    llmuxd_reply reply;
    if (llmuxd_chat(client, session, question, &options, &reply, error)) return -1;
    printf("\n[%s, %u tokens, first text in %.0f ms]\n", reply.finish, (unsigned)reply.completion_tokens,
           reply.first_token_ms);
    llmuxd_reply_free(&reply);
    return 0;
}

static int classify(llmuxd *client, uint64_t session, llmuxd_error *error) {
    const char *topics[] = {"geography", "cooking", "electronics", NULL};
    const char *question = "Was my question about geography, cooking or electronics?";
    llmuxd_choice choice;
    if (llmuxd_choose(client, session, question, topics, NULL, &choice, error)) return -1;
    if (choice.index >= 0)
        printf("topic: %s (%.2f)\n", topics[choice.index], choice.probabilities[choice.index]);
    return 0;
}

static int command(llmuxd *client, uint64_t session, llmuxd_error *error) {
    llmuxd_turn_options options = {
        .json_schema = "{\"type\": \"object\", \"required\": [\"lamp\"], \"additionalProperties\": false,"
                       " \"properties\": {\"lamp\": {\"enum\": [\"on\", \"off\"]}}}",
    };
    llmuxd_reply reply;
    if (llmuxd_chat(client, session, "Turn the lamp on. Answer in JSON.", &options, &reply, error)) return -1;
    puts(reply.text);
    llmuxd_reply_free(&reply);
    return 0;
}

int main(int argc, char **argv) {
    const char *question = argc > 1 ? argv[1] : "What is the capital of France?";
    llmuxd_session_options options = {.system = "Answer in one short sentence."};
    llmuxd_error error;
    uint64_t session;
    llmuxd *client = llmuxd_connect(NULL, 10000, &error);
    bool failed = !client || llmuxd_open(client, &options, &session, NULL, &error) ||
                  answer(client, session, question, &error) || classify(client, session, &error) ||
                  command(client, session, &error) || llmuxd_close(client, session, &error);
    if (failed) fprintf(stderr, "%s: %s\n", error.code, error.message);
    llmuxd_disconnect(client);
    return failed;
}
