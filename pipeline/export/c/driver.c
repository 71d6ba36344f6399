/* The driver of the graph $name, exported by Hopline. hopline_graph.h says how to call it.
 *
 * A graph is a list of stages, joined by edges. Each stage has a function in hopline_graph_model.o,
 * which does a fixed amount of work on buffers at fixed places. This file moves the signal through
 * those buffers. It is the same for every graph, apart from the table in its second part.
 *
 * A step is one position in time, such as a sample or a frame. Positions count from the signal's
 * start and never wrap, and every edge is aligned with the input. So where branches join, the
 * earlier one simply waits in its edge.
 *
 * A stream has one block of memory. Each field whose name ends in `at` is an offset into it.
 */
#include "hopline_graph.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* ---- What a graph is made of ---------------------------------------------------------------- */

/* A signal between stages. Each row is a ring that holds its last `capacity` steps. */
struct edge {
    int rows;  /* its channels, times the values that each has in a step */
    int width; /* the floats in a value: 2 if it is complex */
    int capacity;
    bool is_audio; /* other signals may be infinite, as the logarithm of silence is */
    size_t at;
};

/* A buffer of a stage's function, with `steps` steps for each row of an edge. */
struct port {
    int edge, steps;
    size_t at;
    /* For a region's outputs: how late they come, and their length for so many units of input. */
    int64_t delay;
    int64_t (*length)(int64_t units);
};

/* A buffer of a stage's function, with a live parameter's value at each step. */
struct control {
    int parameter, steps;
    int glide; /* the steps that a change takes */
    size_t at;
};

struct parameter {
    const char *name; /* NULL if the graph does not offer it */
    double initial, lowest, highest;
    bool is_whole;
};

/* A piece of a model's state. Value i belongs to step i / stride % extent. Only `kept` of those
 * steps still count. They start at `first`, and move on by `advance` a hop, modulo `period`. */
struct piece {
    size_t at;
    bool is_double;
    int64_t count, stride, extent, kept, first, advance, period;
};

/* Compiled nodes. Their time counts units: the shortest that is whole steps of every input. */
struct region {
    int hop;           /* the units that its function takes */
    int preroll;       /* the hops to run before the signal, for padding that starts early */
    bool is_stateless; /* then a part of a hop can run by itself */
    int64_t longest;   /* the units that its model has positions for, or 0 for any number */
    size_t end_at, state_at, state_bytes;
    const struct piece *pieces;
    int piece_count;
};

/* Makes `up` steps for every `down`, each from the `reach` steps on either side of it. */
struct resampler {
    int64_t up, down;
    int reach;
    enum { SILENCE, HELD, OFFSET } padding; /* what the signal is taken to be past its ends */
    size_t phase_at;
};

/* A node whose function sees how much input there is, and says what it made and must read next. */
struct chunker {
    size_t received_at, has_ended_at, made_at, starts_at;
};

struct stage {
    void (*function)(unsigned char *memory);
    size_t at;
    const struct port *inputs, *outputs;
    int input_count, output_count, first_control, control_count;
    /* It is one of these three. */
    const struct region *region;
    const struct resampler *resampler;
    const struct chunker *chunker;
};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* These two round down and up even below zero, which C's division does not. */
static inline int64_t divide_down(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b > 0); }

/* ---- This graph ----------------------------------------------------------------------------- */

$table

/* ---- A stream ------------------------------------------------------------------------------- */

enum { ALIGNMENT = 64 };
static const int64_t UNKNOWN_END = (int64_t)1 << 44;
static const float LOUDEST = 64;    /* 36 dB over full scale */
static const double RUNAWAY = 1e18; /* state this large is about to overflow */

struct ramp {
    double value, target, slope;
};

struct progress {
    int64_t done;   /* the units that a region has taken, or the steps that a resampler has made */
    int64_t origin; /* where a region's model last started */
};

/* C has no empty arrays, so some here have a spare element. */
struct hopline_graph {
    unsigned char *memory;
    struct ramp ramps[CONTROL_COUNT + 1];
    struct {
        struct progress stages[STAGE_COUNT + 1];
        int64_t written[EDGE_COUNT];
        int64_t received, given, bad_samples;
        bool has_ended;
        int failure;
    } signal;
};

static float *floats_at(const hopline_graph *self, size_t at)
{
    return (void *)(self->memory + at);
}
static int64_t *integers_at(const hopline_graph *self, size_t at)
{
    return (void *)(self->memory + at);
}

/* ---- Edges ---------------------------------------------------------------------------------- */

/* We tell NaN by its bits, because -ffast-math lets a compiler assume that there is none. */
static const uint32_t INFINITY_BITS = 0x7f800000;

static uint32_t magnitude_bits(const float *value)
{
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits & 0x7fffffff;
}

static float *place_in_ring(const hopline_graph *self, const struct edge *edge, int row,
                            int64_t position)
{
    const int64_t step = (int64_t)row * edge->capacity + position % edge->capacity;
    return floats_at(self, edge->at) + step * edge->width;
}

/* Copies steps to the end of one row, with zeros for bad values. The caller then moves that end. */
static void write_row(hopline_graph *self, int index, int row, const float *from, int64_t count)
{
    const struct edge *edge = &EDGES[index];
    const uint32_t largest = edge->is_audio ? INFINITY_BITS - 1 : INFINITY_BITS;
    int64_t position = self->signal.written[index], bad = 0;
    while (count > 0) {
        const int64_t steps = least(count, edge->capacity - position % edge->capacity);
        float *to = place_in_ring(self, edge, row, position);
        memcpy(to, from, (size_t)steps * edge->width * sizeof *to);
        for (int64_t i = 0; i < steps * edge->width; i++) {
            if (magnitude_bits(&to[i]) > largest) {
                to[i] = 0;
                bad++;
            }
        }
        from += steps * edge->width;
        position += steps;
        count -= steps;
    }
    self->signal.bad_samples += bad;
}

/* Copies steps out of one row. Those before the signal, or not yet written, are zeros. */
static void read_row(hopline_graph *self, int index, int row, int64_t start, int64_t count,
                     float *to)
{
    const struct edge *edge = &EDGES[index];
    const int64_t written = self->signal.written[index], end = least(start + count, written);
    int64_t position = most(start, 0);
    if (position < end && written - position > edge->capacity)
        self->signal.failure = HOPLINE_FAULT;
    if (end - position < count)
        memset(to, 0, (size_t)count * edge->width * sizeof *to);
    while (position < end) {
        const int64_t steps = least(end - position, edge->capacity - position % edge->capacity);
        const float *from = place_in_ring(self, edge, row, position);
        memcpy(to + (position - start) * edge->width, from,
               (size_t)steps * edge->width * sizeof *to);
        position += steps;
    }
}

static float *port_row(const hopline_graph *self, const struct port *port, int row)
{
    return floats_at(self, port->at) + (size_t)row * port->steps * EDGES[port->edge].width;
}

/* Fills the front of an input with its edge's steps from `start` on. */
static void load(hopline_graph *self, const struct port *input, int64_t start, int64_t count)
{
    for (int row = 0; row < EDGES[input->edge].rows; row++)
        read_row(self, input->edge, row, start, count, port_row(self, input, row));
}

/* Appends steps `begin` to `end` of an output to its edge, with zeros for those before `valid`. */
static void unload(hopline_graph *self, const struct port *output, int64_t begin, int64_t valid,
                   int64_t end)
{
    const struct edge *edge = &EDGES[output->edge];
    if (begin >= end)
        return;
    for (int row = 0; row < edge->rows; row++) {
        float *steps = port_row(self, output, row);
        if (valid > begin)
            memset(steps, 0, (size_t)least(valid, end) * edge->width * sizeof *steps);
        write_row(self, output->edge, row, steps + begin * edge->width, end - begin);
    }
    self->signal.written[output->edge] += end - begin;
}

/* ---- Live parameters ------------------------------------------------------------------------ */

static double ramp_after(const struct ramp *ramp, int64_t steps)
{
    const double value = ramp->value + ramp->slope * (double)steps;
    return (ramp->slope > 0 ? value < ramp->target : value > ramp->target) ? value : ramp->target;
}

/* This and the next work on a share of each control's buffer: `part` over `whole`. */
static void load_controls(hopline_graph *self, const struct stage *stage, int64_t part,
                          int64_t whole)
{
    for (int c = stage->first_control; c < stage->first_control + stage->control_count; c++) {
        const struct ramp ramp = self->ramps[c];
        const int64_t count = CONTROLS[c].steps * part / whole;
        float *values = floats_at(self, CONTROLS[c].at);
        for (int64_t i = 0; i < count; i++)
            values[i] = (float)(ramp.value == ramp.target ? ramp.value : ramp_after(&ramp, i + 1));
    }
}

static void advance_controls(hopline_graph *self, const struct stage *stage, int64_t part,
                             int64_t whole)
{
    for (int c = stage->first_control; c < stage->first_control + stage->control_count; c++)
        self->ramps[c].value = ramp_after(&self->ramps[c], CONTROLS[c].steps * part / whole);
}

/* ---- Regions -------------------------------------------------------------------------------- */

static int64_t in_steps(const struct region *region, const struct port *port, int64_t units)
{
    return divide_down(units * port->steps, region->hop);
}

static int64_t preroll_units(const struct region *region)
{
    return (int64_t)region->preroll * region->hop;
}

/* The units that every input has. At the end, shorter inputs count as extended with zeros. */
static int64_t units_received(const hopline_graph *self, const struct stage *stage)
{
    int64_t shortest = UNKNOWN_END, longest = 0;
    for (int i = 0; i < stage->input_count; i++) {
        const struct port *input = &stage->inputs[i];
        const int64_t steps = self->signal.written[input->edge];
        const int64_t per_unit = input->steps / stage->region->hop;
        shortest = least(shortest, divide_down(steps, per_unit));
        longest = most(longest, divide_up(steps, per_unit));
    }
    return self->signal.has_ended ? longest : shortest;
}

/* How many units to take next. At the end, a region steps on zeros until its delay has come out. */
static int64_t units_due(const hopline_graph *self, const struct stage *stage, int64_t done,
                         int64_t received)
{
    const struct region *region = stage->region;
    if (!self->signal.has_ended) {
        const int64_t units = least(received - most(done, 0), region->hop);
        return units == region->hop || region->is_stateless ? units : 0;
    }
    for (int i = 0; i < stage->output_count; i++) {
        const struct port *output = &stage->outputs[i];
        if (in_steps(region, output, done) - output->delay < output->length(received))
            return region->hop;
    }
    return 0;
}

static bool is_runaway(const unsigned char *value, bool is_double)
{
    /* Among numbers of one sign, larger bits mean a larger number, and NaN has the largest. */
    if (is_double) {
        uint64_t bits, limit;
        memcpy(&bits, value, sizeof bits);
        memcpy(&limit, &RUNAWAY, sizeof limit);
        return (bits & INT64_MAX) >= limit;
    }
    const float limit = (float)RUNAWAY;
    return magnitude_bits((const void *)value) >= magnitude_bits(&limit);
}

static bool has_run_away(const hopline_graph *self, const struct region *region, int64_t hops)
{
    for (int p = 0; p < region->piece_count; p++) {
        const struct piece *piece = &region->pieces[p];
        const size_t size = piece->is_double ? sizeof(double) : sizeof(float);
        const int64_t oldest = (piece->first + hops * piece->advance) % piece->period;
        for (int64_t i = 0; i < piece->count; i++) {
            if (!is_runaway(self->memory + piece->at + i * size, piece->is_double))
                continue;
            const int64_t step = i / piece->stride % piece->extent;
            if ((step + piece->period - oldest) % piece->period < piece->kept)
                return true;
        }
    }
    return false;
}

/* If the model's state has gone bad, it starts again as for a new signal. The stream keeps its
 * position, so its output stays aligned with its input. */
static void recover(hopline_graph *self, const struct region *region, struct progress *progress)
{
    const int64_t hops = (progress->done - progress->origin) / region->hop + region->preroll;
    if (has_run_away(self, region, hops)) {
        memset(self->memory + region->state_at, 0, region->state_bytes);
        progress->origin = progress->done + preroll_units(region);
    }
}

static void run_region(hopline_graph *self, const struct stage *stage, struct progress *progress)
{
    const struct region *region = stage->region;
    const bool has_ended = self->signal.has_ended;
    const int64_t received = units_received(self, stage);
    int64_t units;
    while ((units = units_due(self, stage, progress->done, received)) > 0) {
        const int64_t done = progress->done, bad_before = self->signal.bad_samples;
        if (region->longest && (has_ended ? received : done + units) > region->longest) {
            self->signal.failure = HOPLINE_TOO_LONG;
            return;
        }
        for (int i = 0; i < stage->input_count; i++) {
            const struct port *input = &stage->inputs[i];
            load(self, input, in_steps(region, input, done), in_steps(region, input, units));
        }
        load_controls(self, stage, units, region->hop);
        *integers_at(self, region->end_at) =
            has_ended ? most(received - progress->origin, 0) : UNKNOWN_END;

        stage->function(self->memory + stage->at);

        for (int i = 0; i < stage->output_count; i++) {
            const struct port *output = &stage->outputs[i];
            /* We pass on only the steps that lie inside the signal. After a restart, those before
             * the new origin mean nothing. */
            const int64_t first = in_steps(region, output, done) - output->delay;
            const int64_t valid = in_steps(region, output, progress->origin) - first;
            int64_t end = in_steps(region, output, units);
            if (has_ended)
                end = least(end, output->length(received) - first);
            unload(self, output, most(-first, 0), valid, end);
        }
        advance_controls(self, stage, units, region->hop);
        progress->done += units;
        if (self->signal.bad_samples > bad_before)
            recover(self, region, progress);
    }
}

/* ---- Resamplers ----------------------------------------------------------------------------- */

/* What the signal is taken to be beyond an end, from the `count` steps nearest to that end. */
static float padding_for(const struct resampler *resampler, const float *steps, int64_t count,
                         float outermost)
{
    if (resampler->padding != OFFSET)
        return resampler->padding == HELD ? outermost : 0;
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < count; i++)
        mean += steps[i] / (double)count;
    for (int64_t i = 0; i < count; i++)
        variance += (steps[i] - mean) * (steps[i] - mean) / (double)count;
    /* A mean of more than four deviations is no part of the sound. */
    return mean * mean > 16 * variance ? (float)mean : 0;
}

/* The signal lies from `begin` to `end` of a window of `size` steps. This pads the rest. */
static void pad(const struct resampler *resampler, float *window, int64_t begin, int64_t end,
                int64_t size)
{
    if (begin > 0) {
        const int64_t count = least(resampler->reach, end - begin);
        const float value = padding_for(resampler, window + begin, count, window[begin]);
        for (int64_t i = 0; i < begin; i++)
            window[i] = value;
    }
    if (end < size) {
        const int64_t count = resampler->reach;
        const float value = padding_for(resampler, window + end - count, count, window[end - 1]);
        for (int64_t i = end; i < size; i++)
            window[i] = value;
    }
}

static void run_resampler(hopline_graph *self, const struct stage *stage, struct progress *progress)
{
    const struct resampler *resampler = stage->resampler;
    const struct port *input = stage->inputs, *output = stage->outputs;
    const bool has_ended = self->signal.has_ended;
    const int64_t received = self->signal.written[input->edge];
    const int64_t covered = has_ended ? received : received - resampler->reach;
    const int64_t due = divide_up(covered * resampler->up, resampler->down);
    while (progress->done < due) {
        const int64_t place = progress->done * resampler->down;
        const int64_t start = place / resampler->up - (resampler->reach - 1);
        const int64_t count = least(due - progress->done, output->steps);
        const int64_t end = has_ended ? received - start : input->steps;
        load(self, input, start, input->steps);
        for (int row = 0; row < EDGES[input->edge].rows; row++)
            pad(resampler, port_row(self, input, row), -start, end, input->steps);
        *integers_at(self, resampler->phase_at) = place % resampler->up;

        stage->function(self->memory + stage->at);

        unload(self, output, 0, 0, count);
        progress->done += count;
    }
}

/* ---- Chunkers ------------------------------------------------------------------------------- */

static void run_chunker(hopline_graph *self, const struct stage *stage)
{
    const struct chunker *chunker = stage->chunker;
    const int64_t *starts = integers_at(self, chunker->starts_at);
    const int64_t *made = integers_at(self, chunker->made_at);
    int64_t *received = integers_at(self, chunker->received_at);
    int64_t used;
    *integers_at(self, chunker->has_ended_at) = self->signal.has_ended;
    do {
        const int64_t before = starts[0];
        for (int i = 0; i < stage->input_count; i++) {
            received[i] = self->signal.written[stage->inputs[i].edge];
            load(self, &stage->inputs[i], starts[i], stage->inputs[i].steps);
        }
        load_controls(self, stage, 1, 1);

        stage->function(self->memory + stage->at);

        for (int i = 0; i < stage->output_count; i++)
            unload(self, &stage->outputs[i], 0, 0, *made);
        used = starts[0] - before;
        advance_controls(self, stage, used, stage->inputs[0].steps);
    } while (used > 0 || *made > 0);
}

/* ---- The whole graph ------------------------------------------------------------------------ */

static void run_stages(hopline_graph *self)
{
    for (int s = 0; s < STAGE_COUNT; s++) {
        if (STAGES[s].region)
            run_region(self, &STAGES[s], &self->signal.stages[s]);
        else if (STAGES[s].resampler)
            run_resampler(self, &STAGES[s], &self->signal.stages[s]);
        else
            run_chunker(self, &STAGES[s]);
    }
}

static int check_chunk(const hopline_graph *self, int count)
{
    if (count < 0 || count > HOPLINE_GRAPH_MAX_CHUNK)
        return HOPLINE_BAD_COUNT;
    return self->signal.has_ended ? HOPLINE_FLUSHED : self->signal.failure;
}

static bool is_too_loud(const float *const *input, int count)
{
    for (int channel = 0; channel < HOPLINE_GRAPH_INPUT_CHANNELS; channel++) {
        for (int i = 0; i < count; i++) {
            const uint32_t bits = magnitude_bits(&input[channel][i]);
            if (bits > magnitude_bits(&LOUDEST) && bits < INFINITY_BITS)
                return true;
        }
    }
    return false;
}

static void take_input(hopline_graph *self, const float *const *input, int count)
{
    for (int i = 0; i < INPUT_COUNT; i++) {
        for (int row = 0; row < EDGES[INPUTS[i]].rows; row++)
            write_row(self, INPUTS[i], row, *input++, count);
        self->signal.written[INPUTS[i]] += count;
    }
    self->signal.received += count;
    run_stages(self);
}

/* Writes the output's steps from `start` to `end`. Returns their number, or a failure. */
static int give_output(hopline_graph *self, float *const *output, int64_t start, int64_t end)
{
    if (end - start > HOPLINE_GRAPH_MAX_OUTPUT && !self->signal.failure)
        self->signal.failure = HOPLINE_FAULT;
    for (int i = 0; i < OUTPUT_COUNT && !self->signal.failure && end > start; i++)
        for (int row = 0; row < EDGES[OUTPUTS[i]].rows; row++)
            read_row(self, OUTPUTS[i], row, start, end - start, *output++);
    self->signal.given = end;
    return self->signal.failure ? self->signal.failure : (int)(end - start);
}

/* How long the input so far lasts, in the output's steps. The output is never longer. */
static int64_t output_length(const hopline_graph *self)
{
    return divide_up(self->signal.received * OUTPUT_UP, OUTPUT_DOWN);
}

static bool cpu_is_supported(void)
{
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & CPUID_1_ECX) != CPUID_1_ECX)
        return false;
    if (CPUID_7_EBX &&
        (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & CPUID_7_EBX) != CPUID_7_EBX))
        return false;
    if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || (c & CPUID_EXTENDED_ECX) != CPUID_EXTENDED_ECX)
        return false;
    if (SAVED_REGISTERS) { /* wide registers are of no use unless the system saves them */
        __asm__ __volatile__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
        return (a & SAVED_REGISTERS) == SAVED_REGISTERS;
    }
#endif
    return true; /* every Arm64 CPU has NEON */
}

/* ---- The calls in the header ---------------------------------------------------------------- */

int hopline_graph_create(hopline_graph **stream)
{
    *stream = NULL;
    if (!cpu_is_supported())
        return HOPLINE_UNSUPPORTED_CPU;
    hopline_graph *self = calloc(1, sizeof *self + ALIGNMENT + MEMORY_BYTES);
    if (!self)
        return HOPLINE_NO_MEMORY;
    self->memory = (unsigned char *)(self + 1);
    self->memory += ALIGNMENT - (uintptr_t)self->memory % ALIGNMENT;
    for (int c = 0; c < CONTROL_COUNT; c++)
        self->ramps[c].target = PARAMETERS[CONTROLS[c].parameter].initial;
    /* An idle step brings the code and the weights in from disk, so that no push waits for it. */
    for (int s = 0; s < STAGE_COUNT; s++)
        STAGES[s].function(self->memory + STAGES[s].at);
    hopline_graph_reset(self);
    *stream = self;
    return HOPLINE_OK;
}

void hopline_graph_destroy(hopline_graph *self) { free(self); }

void hopline_graph_reset(hopline_graph *self)
{
    memset(self->memory, 0, MEMORY_BYTES);
    memset(&self->signal, 0, sizeof self->signal);
    for (int s = 0; s < STAGE_COUNT; s++)
        if (STAGES[s].region)
            self->signal.stages[s].done = -preroll_units(STAGES[s].region);
    for (int c = 0; c < CONTROL_COUNT; c++) {
        self->ramps[c].value = self->ramps[c].target;
        self->ramps[c].slope = 0;
    }
}

int hopline_graph_push(hopline_graph *self, const float *const *input, int count,
                       float *const *output)
{
    const int problem = check_chunk(self, count);
    if (problem || count == 0)
        return problem;
    if (is_too_loud(input, count))
        return HOPLINE_TOO_LOUD;
    take_input(self, input, count);
    int64_t ready = output_length(self);
    for (int i = 0; i < OUTPUT_COUNT; i++)
        ready = least(ready, self->signal.written[OUTPUTS[i]]);
    return give_output(self, output, self->signal.given, ready);
}

int hopline_graph_process(hopline_graph *self, const float *const *input, int count,
                          float *const *output)
{
    const int problem = check_chunk(self, count);
    if (problem || count == 0)
        return problem;
    const int64_t start = output_length(self) - LATENCY;
    take_input(self, input, count);
    return give_output(self, output, start, output_length(self) - LATENCY);
}

int hopline_graph_flush(hopline_graph *self, float *const *output)
{
    if (!self->signal.has_ended && !self->signal.failure) {
        self->signal.has_ended = true;
        run_stages(self);
    }
    return give_output(self, output, self->signal.given, output_length(self));
}

int hopline_graph_set(hopline_graph *self, const char *name, double value)
{
    int p = 0;
    while (p < PARAMETER_COUNT && !(PARAMETERS[p].name && strcmp(PARAMETERS[p].name, name) == 0))
        p++;
    if (p == PARAMETER_COUNT)
        return HOPLINE_UNKNOWN_PARAMETER;
    if (is_runaway((const unsigned char *)&value, true) || value < PARAMETERS[p].lowest ||
        value > PARAMETERS[p].highest)
        return HOPLINE_OUT_OF_RANGE;
    if (PARAMETERS[p].is_whole && value != (double)(int64_t)value)
        return HOPLINE_OUT_OF_RANGE;
    for (int c = 0; c < CONTROL_COUNT; c++) {
        struct ramp *ramp = &self->ramps[c];
        if (CONTROLS[c].parameter == p && ramp->target != value) {
            ramp->target = value;
            ramp->slope = (value - ramp->value) / CONTROLS[c].glide;
        }
    }
    return HOPLINE_OK;
}

int hopline_graph_latency(void) { return LATENCY; }

int64_t hopline_graph_bad_samples(const hopline_graph *self) { return self->signal.bad_samples; }

const char *hopline_graph_notice(void) { return hopline_graph_notice_text; }

const char *hopline_graph_explain(int result)
{
    switch (result) {
    case HOPLINE_UNSUPPORTED_CPU:
        return "This CPU lacks instructions that the graph needs. Export it for an older --target.";
    case HOPLINE_NO_MEMORY:
        return "There is not enough memory for another stream.";
    case HOPLINE_BAD_COUNT:
        return "A chunk must have from 0 to MAX_CHUNK samples. Split it.";
    case HOPLINE_TOO_LOUD:
        return "Samples are far over full scale, which is 1. Divide those of 16 bits by 32768.";
    case HOPLINE_FLUSHED:
        return "This signal has ended. Call reset to start another.";
    case HOPLINE_UNKNOWN_PARAMETER:
        return "There is no such live parameter. The header lists them.";
    case HOPLINE_OUT_OF_RANGE:
        return "The parameter cannot have this value. The header gives its range.";
    case HOPLINE_TOO_LONG:
        return "The model's table of positions has run out. Call reset sooner.";
    case HOPLINE_FAULT:
        return "A queue has overflowed. This is a fault in Hopline: please report it.";
    default:
        return "All is well.";
    }
}
