/* The graph $name as a LADSPA plug-in, around the calls of hopline_graph.h. */
#include "hopline_graph.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- LADSPA 1.1's binary interface, stated here so that an export needs no SDK --------------- */

enum { HARD_REAL_TIME = 4 };
enum { INPUT = 1, OUTPUT = 2, CONTROL = 4, AUDIO = 8 };
enum { BOUNDED = 3, TOGGLED = 4, INTEGER = 0x20 };
enum {
    DEFAULT_MINIMUM = 0x40,
    DEFAULT_LOW = 0x80,
    DEFAULT_MIDDLE = 0xc0,
    DEFAULT_HIGH = 0x100,
    DEFAULT_MAXIMUM = 0x140,
    DEFAULT_0 = 0x200,
    DEFAULT_1 = 0x240,
    DEFAULT_100 = 0x280,
    DEFAULT_440 = 0x2c0
};

struct hint {
    int flags;
    float lower, upper;
};

struct descriptor {
    unsigned long id;
    const char *label;
    int properties;
    const char *name, *maker, *copyright;
    unsigned long port_count;
    const int *port_kinds;
    const char *const *port_names;
    const struct hint *port_hints;
    void *data;
    void *(*instantiate)(const struct descriptor *, unsigned long rate);
    void (*connect_port)(void *, unsigned long port, float *place);
    void (*activate)(void *);
    void (*run)(void *, unsigned long count);
    void (*run_adding)(void *, unsigned long count);
    void (*set_run_adding_gain)(void *, float gain);
    void (*deactivate)(void *);
    void (*cleanup)(void *);
};

/* ---- This graph ----------------------------------------------------------------------------- */

/* What the graph really allows. A hint's range may be wider, so that it can state the default. */
struct range {
    double lowest, highest;
};

$table

/* ---- The plug-in ---------------------------------------------------------------------------- */

/* The ports are the inputs, the outputs, the controls and the latency, in this order. */
enum {
    INS = HOPLINE_GRAPH_INPUT_CHANNELS,
    OUTS = HOPLINE_GRAPH_OUTPUT_CHANNELS,
    FIRST_CONTROL = INS + OUTS,
    LATENCY_PORT = FIRST_CONTROL + CONTROL_COUNT,
    PORT_COUNT
};

struct plugin {
    hopline_graph *stream;
    float *ports[PORT_COUNT];
    bool has_begun;
};

static void *instantiate(const struct descriptor *descriptor, unsigned long rate)
{
    /* LADSPA has no way to say why, so the reason goes to the host's log. */
    if (rate != HOPLINE_GRAPH_RATE) {
        fprintf(stderr,
                "%s: this plug-in is for %d Hz, but its host runs at %lu Hz. Resample, or export "
                "it with --rate %lu.\n",
                descriptor->label, HOPLINE_GRAPH_RATE, rate, rate);
        return NULL;
    }
    struct plugin *self = calloc(1, sizeof *self);
    const int result = self ? hopline_graph_create(&self->stream) : HOPLINE_NO_MEMORY;
    if (result != HOPLINE_OK) {
        fprintf(stderr, "%s: %s\n", descriptor->label, hopline_graph_explain(result));
        free(self);
        return NULL;
    }
    return self;
}

static void connect_port(void *handle, unsigned long port, float *place)
{
    if (port < PORT_COUNT)
        ((struct plugin *)handle)->ports[port] = place;
}

static void activate(void *handle) { ((struct plugin *)handle)->has_begun = false; }

/* Hosts may give any value, so we take the nearest that is allowed. NaN changes nothing. */
static void follow_control(struct plugin *self, int control)
{
    const int port = FIRST_CONTROL + control, flags = PORT_HINTS[port].flags;
    if (!self->ports[port] || *self->ports[port] != *self->ports[port])
        return;
    double value = flags & TOGGLED ? *self->ports[port] > 0 : *self->ports[port];
    value = value < RANGES[control].lowest ? RANGES[control].lowest : value;
    value = value > RANGES[control].highest ? RANGES[control].highest : value;
    if (flags & INTEGER)
        value = (double)(int64_t)(value + (value < 0 ? -0.5 : 0.5));
    hopline_graph_set(self->stream, PORT_NAMES[port], value);
}

static void run(void *handle, unsigned long count)
{
    struct plugin *self = handle;
    for (int control = 0; control < CONTROL_COUNT; control++)
        follow_control(self, control);
    if (!self->has_begun) { /* only now are the controls known, and the signal starts at those */
        hopline_graph_reset(self->stream);
        self->has_begun = count > 0;
    }
    if (self->ports[LATENCY_PORT])
        *self->ports[LATENCY_PORT] = (float)hopline_graph_latency();

    for (unsigned long done = 0; done < count; done += HOPLINE_GRAPH_MAX_CHUNK) {
        const int part =
            count - done < HOPLINE_GRAPH_MAX_CHUNK ? (int)(count - done) : HOPLINE_GRAPH_MAX_CHUNK;
        const float *input[INS];
        float *output[OUTS];
        for (int c = 0; c < INS; c++)
            input[c] = self->ports[c] + done;
        for (int c = 0; c < OUTS; c++)
            output[c] = self->ports[INS + c] + done;
        if (hopline_graph_process(self->stream, input, part, output) < 0)
            for (int c = 0; c < OUTS; c++)
                memset(output[c], 0, part * sizeof(float));
    }
}

static void cleanup(void *handle)
{
    if (handle) /* FFmpeg also cleans up after an instance that was refused */
        hopline_graph_destroy(((struct plugin *)handle)->stream);
    free(handle);
}

extern const char hopline_graph_notice_text[];

static const struct descriptor DESCRIPTOR = {
    .id = UNIQUE_ID,
    .label = LABEL,
    .properties = HARD_REAL_TIME,
    .name = TITLE,
    .maker = "Hopline",
    .copyright = hopline_graph_notice_text,
    .port_count = PORT_COUNT,
    .port_kinds = PORT_KINDS,
    .port_names = PORT_NAMES,
    .port_hints = PORT_HINTS,
    .instantiate = instantiate,
    .connect_port = connect_port,
    .activate = activate,
    .run = run,
    .cleanup = cleanup,
};

__attribute__((visibility("default"))) const struct descriptor *ladspa_descriptor(
    unsigned long index)
{
    return index == 0 ? &DESCRIPTOR : NULL;
}
