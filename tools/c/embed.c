/* Texts to vectors. */
#include "internal.h"

typedef struct {
    llmuxd_vectors *vectors;
    size_t num_texts;
} embedding;

void llmuxd_vectors_free(llmuxd_vectors *vectors) {
    free(vectors->values);
    memset(vectors, 0, sizeof *vectors);
}

static void pack_texts(lx_params *params, const lx_batches *job, size_t start, size_t count) {
    lx_put_text(params, "encoding", "float32");
    lx_pack_texts(lx_key(params, "texts"), (const char *const *)job->list + start, count);
}

static float little_endian_float(const unsigned char *bytes) {
    uint32_t bits = bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int read_vectors(msgpack_object result, void *target, llmuxd_error *error) {
    const embedding *job = target;
    llmuxd_vectors *vectors = job->vectors;
    msgpack_object batch = lx_field(result, "vectors");
    vectors->prompt_tokens += (uint32_t)lx_integer(lx_field(lx_field(result, "usage"), "prompt_tokens"));
    for (size_t i = 0; i < lx_length(batch) && vectors->num_vectors < job->num_texts; i++) {
        msgpack_object packed = lx_item(batch, i);
        size_t dimensions = packed.type == MSGPACK_OBJECT_BIN ? packed.via.bin.size / sizeof(float) : 0;
        if (!dimensions || (vectors->values && dimensions != vectors->dimensions))
            return lx_fail(error, "busy", "the vectors differ in size: the model was replaced meanwhile");
        if (!vectors->values && !(vectors->values = calloc(job->num_texts, dimensions * sizeof(float))))
            return lx_fail(error, "out_of_memory", "no memory for the vectors");
        vectors->dimensions = dimensions;
        float *vector = vectors->values + vectors->num_vectors++ * dimensions;
        for (size_t j = 0; j < dimensions; j++)
            vector[j] = little_endian_float((const unsigned char *)packed.via.bin.ptr + j * sizeof(float));
    }
    return 0;
}

int llmuxd_embed(llmuxd *client, const char *const *texts, const llmuxd_text_options *options,
                 llmuxd_vectors *vectors, llmuxd_error *error) {
    embedding target = {vectors, lx_count_texts(texts)};
    lx_batches job = {.method = "embed",
                      .options = options ? options : &(llmuxd_text_options){0},
                      .list = texts,
                      .length = target.num_texts,
                      .pack = pack_texts,
                      .read = read_vectors,
                      .target = &target};
    memset(vectors, 0, sizeof *vectors);
    if (!job.length || !lx_run_batches(client, &job, error)) return 0;
    llmuxd_vectors_free(vectors);
    return -1;
}
