/* Misuses an exported embedder, and uses it from threads and a child. Prints the lines that fail.
 * The arguments are its folder, then folders whose weights are wrong. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "graphrt_model.h"

#define CHECK(holds) ((holds) || printf("line %d: %s\n", __LINE__, graphrt_model_last_error()))
#define FAILS(call, status, words) \
    CHECK(graphrt_model_##call == GRAPHRT_##status && strstr(graphrt_model_last_error(), words))

enum { COUNT = 60, WIDTH = GRAPHRT_MODEL_WIDTH };
static graphrt_model *model;
static const char *texts[COUNT];
static float alone[COUNT][WIDTH];

/* Names that a program may well have, and that the static library must leave to it. */
int work, prepare, serve;

static void *run_batch(void *result) {
    float(*together)[WIDTH] = malloc(sizeof alone);
    CHECK(!graphrt_model_run_batch(model, texts, NULL, COUNT, together[0]));
    CHECK(!memcmp(together, alone, sizeof alone));
    free(together);
    return result;
}

static void *run_with_own_error(void *result) {
    CHECK(!*graphrt_model_last_error());
    return run_batch(result);
}

int main(int argc, char **argv) {
    float out[COUNT * WIDTH];
    int32_t ids[GRAPHRT_MODEL_MAX_LENGTH + 1] = {0}, segments[2] = {0, 7};
    size_t length = 2;

    FAILS(load(NULL, 1, &model), BAD_ARGUMENT, "folder");
    FAILS(load(argv[1], 1, NULL), BAD_ARGUMENT, "model");
    FAILS(load(argv[1], 0, &model), BAD_ARGUMENT, "threads");
    for (int n = 2; n < argc; n++) FAILS(load(argv[n], 2, &model), BAD_WEIGHTS, argv[n]);
    CHECK(!model);
    graphrt_model_free(NULL);
    CHECK(!graphrt_model_load(argv[1], 3, &model));

    FAILS(run(NULL, "a", 1, out), BAD_ARGUMENT, "model");
    FAILS(run(model, NULL, 0, out), BAD_ARGUMENT, "text");
    FAILS(run(model, "a", 1, NULL), BAD_ARGUMENT, "result");
    FAILS(run(model, "a", -1, out), BAD_ARGUMENT, "size");
    FAILS(run_batch(model, NULL, NULL, 1, out), BAD_ARGUMENT, "texts");
    FAILS(run_pairs(model, texts, NULL, 1, out), BAD_ARGUMENT, "item 0");
    FAILS(run_ids(model, ids, NULL, NULL, 1, out), BAD_ARGUMENT, "lengths");
    FAILS(tokenize("a", 1, ids, NULL), BAD_ARGUMENT, "count");
    CHECK(!graphrt_model_run_batch(model, NULL, NULL, 0, NULL) && !graphrt_model_label(0));

    FAILS(run_ids(model, ids, segments, &length, 1, out), BAD_IDS, "id 7");
    ids[1] = -1;
    FAILS(run_ids(model, ids, NULL, &length, 1, out), BAD_IDS, "id -1");
    ids[1] = 1 << 30;
    FAILS(run_ids(model, ids, NULL, &length, 1, out), BAD_IDS, "vocabulary");
    length = 0;
    FAILS(run_ids(model, ids, NULL, &length, 1, out), BAD_IDS, "0 tokens");
    length = GRAPHRT_MODEL_MAX_LENGTH + 1;
    FAILS(run_ids(model, ids, NULL, &length, 1, out), BAD_IDS, "tokens");

    /* Each on the heap with no NUL after it, where valgrind sees a read past its end. */
    const char *prose = "The cat sat on the mat, and the dog \xe2\x80\x94 which was black \xe2\x80\x94 did not.";
    for (size_t n = 0; n < COUNT; n++) {
        size_t size = n + 1;
        char *bare = memcpy(malloc(size), prose, size);
        int is_whole = (prose[size] & 0xC0) != 0x80;
        CHECK(graphrt_model_run(model, bare, size, out) == (is_whole ? 0 : GRAPHRT_BAD_TEXT));
        free(bare);
        texts[n] = is_whole ? prose + size : "";
        CHECK(!graphrt_model_run(model, texts[n], strlen(texts[n]), alone[n]));
    }

    pthread_t threads[3];
    for (int n = 0; n < 3; n++) pthread_create(&threads[n], NULL, run_with_own_error, NULL);
    for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);

    if (!getenv("NO_FORK")) {
        int status;
        fflush(stdout);
        if (!fork()) {
            run_batch(NULL);
            graphrt_model_free(model);
            return 0;
        }
        CHECK(wait(&status) > 0 && status == 0);
    }

    texts[COUNT - 2] = texts[COUNT - 9] = "\xff";
    FAILS(run_batch(model, texts, NULL, COUNT, out), BAD_TEXT, "item 51 ");
    graphrt_model_free(model);
    return 0;
}
