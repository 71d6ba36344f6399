/* The graph $name, exported by Hopline for $target.
 *
 * Compile hopline_graph.c, and link it with hopline_graph_model.o. They need only libc.
 * hopline_graph_NOTICE.txt has the licences and credits, which must go wherever they go.
 *
 * Samples are floats, with full scale at 1. `input` and `output` hold a pointer for each channel,
 * and may point to the same memory.
 *
$channels
 *
 * Only create and destroy allocate, lock or call the system, so an audio thread may call all the
 * rest. Streams share nothing that changes. Use each from one thread at a time.
 */
#ifndef HOPLINE_GRAPH_H
#define HOPLINE_GRAPH_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$sizes

/* All exported graphs share these. A call that fails returns one of the negative ones. */
#ifndef HOPLINE_RESULTS
#define HOPLINE_RESULTS
enum {
    HOPLINE_OK = 0,
    HOPLINE_UNSUPPORTED_CPU = -1,
    HOPLINE_NO_MEMORY = -2,
    HOPLINE_BAD_COUNT = -3,
    HOPLINE_TOO_LOUD = -4,
    HOPLINE_FLUSHED = -5,
    HOPLINE_UNKNOWN_PARAMETER = -6,
    HOPLINE_OUT_OF_RANGE = -7,
    HOPLINE_TOO_LONG = -8,
    HOPLINE_FAULT = -9
};
#endif

typedef struct hopline_graph hopline_graph;

/* Makes a stream. On failure, *stream is NULL. */
int hopline_graph_create(hopline_graph **stream);

/* Frees a stream. NULL is allowed. */
void hopline_graph_destroy(hopline_graph *stream);

/* Takes `count` samples of each input channel, and returns how many it wrote to each output
 * channel, which needs room for MAX_OUTPUT. The graph's delay is trimmed off, so the first calls
 * may give nothing, and the output lines up with the input.
 *
 * NaN and infinity count as zeros. A chunk with a sample beyond 64 is refused whole, since it must
 * be on another scale. */
int hopline_graph_push(hopline_graph *stream, const float *const *input, int count,
                       float *const *output);

/* Use this instead of push in an audio callback. Its output starts with latency() samples of
 * silence, so it always writes as much time as it takes: `count` samples, if the rates are the
 * same. It refuses no sample as too loud. */
int hopline_graph_process(hopline_graph *stream, const float *const *input, int count,
                          float *const *output);

/* Ends the signal and writes the rest, as push does. Only reset starts another. */
int hopline_graph_flush(hopline_graph *stream, float *const *output);

/* Starts a new signal. Live parameters keep their values, and stop gliding. */
void hopline_graph_reset(hopline_graph *stream);

/* Moves a live parameter to a new value, gliding over 50 ms. To start a signal at that value, call
 * reset after this.
 *
$parameters
 */
int hopline_graph_set(hopline_graph *stream, const char *name, double value);

/* In output samples: process lags the input by exactly this much, and push by at most this. */
int hopline_graph_latency(void);

/* How many NaN or infinite values of this signal, given or made, were taken as zeros. */
int64_t hopline_graph_bad_samples(const hopline_graph *stream);

/* What a result means, and what to do about it. */
const char *hopline_graph_explain(int result);

/* The text of hopline_graph_NOTICE.txt, in UTF-8. */
const char *hopline_graph_notice(void);

#ifdef __cplusplus
}
#endif

#endif
