/* One sample's problem on a tree ensemble: a cell for each variable, so that the goal is met at least cost.
   native.py mirrors `Model` and `Sample`. Cells are numbered through all the variables. */

#pragma once
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LEAF (-1)
#define EACH(i, count) for (int i = 0, end_##i = (int)(count); i < end_##i; i++)
#define FROM(i, first, last) for (int i = (first), end_##i = (last); i < end_##i; i++)

enum Norm { L0, L1, L2, LINF };

typedef struct {
    int64_t variables, trees, classes, constraints, norm;
    int64_t most_leaves, most_turns, most_slots; /* in one tree, in one tree, and of variables in all trees */
    int64_t rounds_wholes, rounds_derived;       /* to float32 */
    double gap;                                  /* the share by which a new point must be cheaper */
    const int32_t *roots, *variable, *left, *right, *first_turn, *turns, *first_cell;
    const double *base, *values;
    const double *rounding; /* the most that adding each leaf can change a margin by; 0 if it is exact */
    double least_rounding;
    const uint8_t *is_whole, *is_derived;
    const int32_t *first_operator, *operators;
    const double *arguments;
    const int32_t *first_input,
        *inputs;            /* the variables that each constraint rests on, none of them derived */
    const int32_t *defines; /* the variable that each derives, or -1 for a relation */
} Model;

typedef struct {
    int64_t ways, pairs; /* the goal is met if, in any one way, each pair's first class beats its second */
    const int32_t *classes;
    const double *cost, *low, *high; /* of each cell, and its values: NaN if it is a category or missing */
    const int32_t *own;              /* each variable's clean cell */
    const double *clean, *up, *down; /* its clean value, and the distance of a rise and of a fall by 1 */
    int (*is_success)(const int32_t *cell, const double *value); /* asks the model itself */
    int64_t always_asks, most_work;
    double focus, lower, upper; /* as costs, which in l2 are squares. No focus is 0. */
    int32_t *cell;              /* the best point */
    double *value;
} Sample;

typedef struct {
    int32_t *cell;
    double *value;
} Point;

typedef struct {
    double low, high; /* none if low > high. A condition may hold if `high` is 1. */
    int may_be_nan;
} Range;

typedef struct {
    const Model *model;
    Sample *sample;
    char *memory, *memory_end;
    int64_t work, work_limit;
    jmp_buf *out_of_work;
    double budget;     /* the most that a point of interest may cost */
    double *threshold; /* for each way, a margin at or below which it is known to fail */
    double
        *allowance; /* for each relation, the most rounding that "at most" allows; negative if it is waived */
    int way;
    uint64_t random;
    int *places;
    double *scratch[2]; /* each has room for a tree's leaves, and for all the cells */
} Search;

static inline double larger(double a, double b) { return a > b ? a : b; }
static inline double smaller(double a, double b) { return a < b ? a : b; }

/* From a stack. A caller frees all that it took by resetting `memory`. */
static inline void *take(Search *s, size_t count, size_t size) {
    size_t bytes = (count * size + 7) & ~(size_t)7;
    if (bytes > (size_t)(s->memory_end - s->memory)) longjmp(*s->out_of_work, 1);
    s->memory += bytes;
    return s->memory - bytes;
}

#define NEW(type, count) ((type *)take(s, count, sizeof(type)))
#define ZEROS(type, count) ((type *)memset(NEW(type, count), 0, (count) * sizeof(type)))
#define COPY(type, from, count) ((type *)memcpy(NEW(type, count), from, (count) * sizeof(type)))

/* Work is counted and not timed, so that a run gives the same results on any machine. */
static inline void spend(Search *s, int64_t work) {
    if ((s->work += work) > s->work_limit) longjmp(*s->out_of_work, 1);
}

/* The most that a point may cost, to improve on the best. */
static inline double to_improve(const Search *s) {
    const Sample *x = s->sample;
    double beyond_focus = larger(x->focus, smaller(x->focus * (1 + 1e-5), x->upper * (1 - 1e-9)));
    return x->upper <= x->focus ? -1 : larger(beyond_focus, x->upper * (1 - s->model->gap));
}

static inline int goes_right(const Model *m, int node, int cell) {
    int side = 0;
    FROM(turn, m->first_turn[node], m->first_turn[node + 1]) side ^= m->turns[turn] <= cell;
    return side;
}

static inline int child(const Model *m, int node, int is_right) {
    return is_right ? m->right[node] : m->left[node];
}

static inline int leaf_at(const Model *m, int node, const int32_t *cell) {
    while (m->variable[node] != LEAF) node = child(m, node, goes_right(m, node, cell[m->variable[node]]));
    return node;
}

static inline const int32_t *pair_of(const Search *s, int way, int pair) {
    return s->sample->classes + 2 * (way * s->sample->pairs + pair);
}

/* What a leaf adds to a pair's margin, if rounding favours the attacker. */
static inline double leaf_margin(const Model *m, int leaf, const int32_t *pair) {
    const double *values = m->values + leaf * m->classes;
    return values[pair[0]] - values[pair[1]] + m->rounding[leaf];
}

static inline double combined(const Model *m, double a, double b) {
    return m->norm == LINF ? larger(a, b) : a + b;
}

/* The cost of a value within a cell. */
static double price(const Search *s, int v, int cell, double value) {
    const Sample *x = s->sample;
    double move = value - x->clean[v], size = move > 0 ? move * x->up[v] : move < 0 ? -move * x->down[v] : 0;
    return larger(x->cost[cell], s->model->norm == L0 ? size > 0 : s->model->norm == L2 ? size * size : size);
}

static double cost_of(const Search *s, Point p) {
    double total = 0;
    EACH(v, s->model->variables) total = combined(s->model, total, price(s, v, p.cell[v], p.value[v]));
    return total;
}

/* The value of a cell, within `low` and `high`, that is nearest to the clean one. */
static double nearest(const Sample *x, int v, int cell, double low, double high) {
    if (isnan(x->low[cell])) return NAN;
    return smaller(larger(x->clean[v], larger(low, x->low[cell])), smaller(high, x->high[cell]));
}

static Point copy_of(Search *s, Point p) {
    return (Point){COPY(int32_t, p.cell, s->model->variables), COPY(double, p.value, s->model->variables)};
}

static Point point_in(Search *s, const int32_t *cell) {
    Point p = {COPY(int32_t, cell, s->model->variables), NEW(double, s->model->variables)};
    EACH(v, s->model->variables) p.value[v] = nearest(s->sample, v, cell[v], -INFINITY, INFINITY);
    return p;
}
