/* Makes the calls that standard input lists on two streams of one export, and writes their results.
 * Each buffer has exactly the size that the header asks for, so that a sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>

enum { INS = GRAPH(INPUT_CHANNELS), OUTS = GRAPH(OUTPUT_CHANNELS) };

static void get(void *place, size_t size)
{
    if (size && fread(place, size, 1, stdin) != 1)
        exit(3);
}

static void with_samples(stream_type *stream, char call, int count)
{
    float *input[INS], *output[OUTS];
    const int is_in_place = call == 'i', size = count < 0 ? 0 : count;
    for (int c = 0; c < INS; c++) {
        input[c] = malloc(size * sizeof(float));
        get(input[c], size * sizeof(float));
    }
    for (int c = 0; c < OUTS; c++)
        output[c] = is_in_place ? input[c] : malloc(GRAPH(MAX_OUTPUT) * sizeof(float));
    const float *const *given = (const float *const *)input;
    const int result = call == 'f'   ? graph(flush)(stream, output)
                       : call == 'p' ? graph(push)(stream, given, count, output)
                                     : graph(process)(stream, given, count, output);
    fwrite(&result, sizeof result, 1, stdout);
    for (int c = 0; c < OUTS && result > 0; c++)
        fwrite(output[c], sizeof(float), result, stdout);
    for (int c = 0; c < INS; c++)
        free(input[c]);
    for (int c = 0; c < OUTS && !is_in_place; c++)
        free(output[c]);
}

int main(void)
{
    stream_type *streams[2];
    int current = 0, call, count, result;
    for (int s = 0; s < 2; s++)
        if ((result = graph(create)(&streams[s])) != HOPLINE_OK)
            return fprintf(stderr, "%s\n", graph(explain)(result)), 2;
    while ((call = getchar()) != EOF) {
        char name[256] = "";
        double value;
        get(&count, sizeof count);
        result = 0;
        switch (call) {
        case 's':
            get(name, count);
            get(&value, sizeof value);
            result = graph(set)(streams[current], name, value);
            break;
        case 'r': graph(reset)(streams[current]); break;
        case 'o': current = !current; break;
        case 'l': result = graph(latency)(); break;
        case 'b': result = (int)graph(bad_samples)(streams[current]); break;
        default: with_samples(streams[current], call, count); continue;
        }
        fwrite(&result, sizeof result, 1, stdout);
    }
    graph(destroy)(streams[0]);
    graph(destroy)(streams[1]);
    return 0;
}
