/* Runs the graph from standard input to standard output, on raw interleaved floats. Build it with:
 *     cc -O2 hopline_graph_example.c hopline_graph.c hopline_graph_model.o -o example */
#include <stdio.h>
#include "hopline_graph.h"

enum { CHUNK = 480, INS = HOPLINE_GRAPH_INPUT_CHANNELS, OUTS = HOPLINE_GRAPH_OUTPUT_CHANNELS };
static float frames[CHUNK][INS], in[INS][CHUNK], out[OUTS][HOPLINE_GRAPH_MAX_OUTPUT];

int main(void)
{
    const float *input[INS];
    float *output[OUTS];
    for (int c = 0; c < INS; c++) input[c] = in[c];
    for (int c = 0; c < OUTS; c++) output[c] = out[c];

    hopline_graph *stream;
    int count = 1, result = hopline_graph_create(&stream);
    while (count > 0 && result >= 0) {
        count = (int)fread(frames, sizeof frames[0], CHUNK, stdin);
        for (int i = 0; i < count; i++)
            for (int c = 0; c < INS; c++) in[c][i] = frames[i][c];
        if (count > 0) result = hopline_graph_push(stream, input, count, output);
        else result = hopline_graph_flush(stream, output);
        for (int i = 0; i < result; i++)
            for (int c = 0; c < OUTS; c++) fwrite(&out[c][i], sizeof(float), 1, stdout);
    }
    if (result < 0) fprintf(stderr, "%s\n", hopline_graph_explain(result));
    hopline_graph_destroy(stream);
    return result < 0;
}
