/* Runs an exported model on each line of standard input.
 *
 *     graphrt export -m sentence-transformers/all-MiniLM-L6-v2 -o model
 *     cc examples/c/run.c -Imodel model/libgraphrt_model.a -pthread -o run
 *     ./run model 4 < texts.txt          a line of numbers each, or a classifier's label=score
 *     ./run model 4 ids < texts.txt      the token ids instead
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graphrt_model.h"

enum { BATCH = 256 };

static int print_ids(const char *text, size_t size) {
    int32_t ids[GRAPHRT_MODEL_MAX_LENGTH];
    size_t count;
    int status = graphrt_model_tokenize(text, size, ids, &count);
    for (size_t n = 0; status == GRAPHRT_OK && n < count; n++)
        printf("%d%c", (int)ids[n], n + 1 < count ? ' ' : '\n');
    return status;
}

static int print_results(graphrt_model *model, char **texts, size_t *sizes, size_t count) {
    static float results[BATCH][GRAPHRT_MODEL_WIDTH];
    int status = graphrt_model_run_batch(model, (const char **)texts, sizes, count, results[0]);
    for (size_t item = 0; status == GRAPHRT_OK && item < count; item++) {
        for (size_t n = 0; n < GRAPHRT_MODEL_WIDTH; n++) {
            const char *label = graphrt_model_label(n);
            if (label) printf("%s=", label);
            printf("%.9g%c", results[item][n], n + 1 < GRAPHRT_MODEL_WIDTH ? ' ' : '\n');
        }
    }
    return status;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc > 4 || (argc == 4 && strcmp(argv[3], "ids"))) {
        fprintf(stderr, "usage: %s FOLDER THREADS [ids] < TEXTS\n", argv[0]);
        return 2;
    }
    graphrt_model *model;
    char *texts[BATCH] = {0};
    size_t sizes[BATCH], capacities[BATCH] = {0}, count = BATCH;

    int status = graphrt_model_load(argv[1], atoi(argv[2]), &model);
    while (status == GRAPHRT_OK && count == BATCH) {
        for (count = 0; count < BATCH; count++) {
            ssize_t size = getline(&texts[count], &capacities[count], stdin);
            if (size < 0) break;
            sizes[count] = (size_t)size - (texts[count][size - 1] == '\n');
        }
        if (argc == 3) status = print_results(model, texts, sizes, count);
        for (size_t n = 0; argc == 4 && status == GRAPHRT_OK && n < count; n++)
            status = print_ids(texts[n], sizes[n]);
    }
    if (status != GRAPHRT_OK) fprintf(stderr, "%s\n", graphrt_model_last_error());

    graphrt_model_free(model);
    for (size_t n = 0; n < BATCH; n++) free(texts[n]);
    return status != GRAPHRT_OK;
}
