/* The least change that meets a goal on a tree ensemble: a local search for points, and then branch and bound
   within ever larger budgets. docs/trees.md explains it. */

#include "branching.h"

#define MEMORY ((size_t)1 << 29)

static Node root_of(Search *s) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    int cells = m->first_cell[m->variables];
    Node n = {COPY(int, m->first_cell, m->variables + 1), NEW(int, cells), COPY(double, x->cost, cells)};
    n.own_value = ZEROS(double, cells), n.belief = NEW(double, cells), n.range = NEW(Range, m->variables);
    EACH(v, m->variables) {
        n.range[v] = NONE;
        FROM(c, m->first_cell[v], m->first_cell[v + 1]) {
            n.cell[c] = c, n.belief[c] = x->cost[c] < INFINITY ? 0 : DEAD;
            if (x->cost[c] < INFINITY && !isnan(x->low[c]))
                n.range[v] = hull(n.range[v], (Range){x->low[c], x->high[c]});
        }
    }
    return n;
}

typedef void Step(Search *s, const Node *root, double setting);

/* A step that runs out of work or memory ends there, and what it has entered in the sample stays. */
static void within(Search *s, double work, Step *step, const Node *root, double setting) {
    jmp_buf out_of_work;
    char *memory = s->memory;
    s->out_of_work = &out_of_work, s->work_limit = s->work + work;
    if (!setjmp(out_of_work)) step(s, root, setting);
    s->memory = memory;
}

static void improve(Search *s, const Node *root, double starts) {
    EACH(start, starts)
        EACH(way, s->sample->ways) {
            if (s->sample->upper <= larger(s->sample->focus, s->sample->lower)) return;
            s->way = way;
            search_locally(s, s->sample->upper < INFINITY && start % 4, root->range);
        }
}

/* Finds the cheapest point within a budget, or proves that there is none. */
static void prove(Search *s, const Node *root, double budget) {
    Sample *x = s->sample;
    s->budget = smaller(budget, to_improve(s));
    if (s->model->norm == L0) s->budget = floor(s->budget);
    EACH(way, x->ways) {
        char *memory = s->memory;
        s->way = way;
        explore(s, child_of(s, root));
        s->memory = memory;
    }
    x->lower = larger(x->lower, s->model->norm == L0 && s->budget >= 0 ? floor(s->budget) + 1 : s->budget);
}

static void trim_best(Search *s, const Node *root, double setting) {
    int pair;
    double rounding;
    for (s->way = 0; s->way < s->sample->ways; s->way++)
        if (margin_at(s, s->way, s->sample->cell, &pair, &rounding) > s->threshold[s->way]) return trim(s);
}

static int is_settled(const Search *s, double whole) {
    const Sample *x = s->sample;
    return x->lower >= smaller(to_improve(s), whole) || (x->focus && x->lower > x->focus);
}

/* A little more than the dearest point costs. */
static double whole_cost(const Search *s) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    double whole = 0;
    EACH(v, m->variables) {
        double most = 0;
        FROM(c, m->first_cell[v], m->first_cell[v + 1])
            if (x->cost[c] < INFINITY)
                most = larger(most, larger(price(s, v, c, x->low[c]), price(s, v, c, x->high[c])));
        whole = combined(m, whole, most);
    }
    return whole * (1 + 1e-9) + 1e-30;
}

/* Proves ever larger budgets, each meant to take three times the work of the last. So little work is
   repeated, and the lower bound rises until the work is done. A budget that takes far more is given up for a
   smaller. */
static void deepen(Search *s, const Node *root, double whole) {
    Sample *x = s->sample;
    double order = s->model->norm == L2 ? 2 : 1, step = 0.25, first = 0.5, last_work = 0, patience = 10;
    while (!is_settled(s, whole) && s->work < x->most_work) {
        double top = smaller(to_improve(s), x->focus ? x->focus * (1 + 1e-4) : whole), lower = x->lower;
        double budget = lower ? smaller(lower * pow(1 + step, order), top) : top * pow(first, order);
        double allowed = patience * larger(last_work, 1e6);
        if (s->model->norm == L0) budget = lower, allowed = INFINITY;
        int64_t before = s->work;
        within(s, smaller(allowed, x->most_work - s->work), prove, root, budget);
        double work = s->work - before, growth = last_work ? work / last_work : 3;
        if (x->lower > lower) {
            step = smaller(1, step * larger(0.5, smaller(2, log(3) / log(larger(growth, 1.01)))));
            last_work = work;
        } else if (s->model->norm == L0) return;
        else {
            s->work += 1000, patience *= 2, first /= 4;
            if (lower) step = (pow(budget / lower, 1 / order) - 1) / 2;
        }
    }
}

static void solve(Search *s, const Node *root) {
    Sample *x = s->sample;
    double whole = whole_cost(s);
    within(s, x->most_work / 20, improve, root, 4);
    if (!is_settled(s, whole))
        within(s, smaller(x->most_work / 20, 2e7), prove, root, x->focus ? x->focus * (1 + 1e-4) : whole);
    if (!is_settled(s, whole)) within(s, x->most_work / 100, improve, root, 1 << 20);
    deepen(s, root, whole);
    if (!is_settled(s, whole)) within(s, x->most_work / 10, improve, root, 1 << 20);
    if (x->lower >= whole && x->upper == INFINITY) x->lower = INFINITY;
    if (x->upper < INFINITY) within(s, x->most_work / 10, trim_best, root, 0);
}

/* Goes on from the sample's `lower`. Returns the work done, or -1 without memory. */
int64_t search(const Model *model, Sample *sample) {
    char *memory = malloc(MEMORY);
    if (!memory) return -1;
    jmp_buf out_of_memory;
    Search state = {model, sample, memory, memory + MEMORY, .out_of_work = &out_of_memory}, *s = &state;
    if (setjmp(out_of_memory)) return free(memory), -1;
    size_t most = larger(model->most_leaves, model->first_cell[model->variables]) + 1;
    s->places = NEW(int, most), s->scratch[0] = NEW(double, most), s->scratch[1] = NEW(double, most);
    s->threshold = NEW(double, sample->ways);
    EACH(way, sample->ways) s->threshold[way] = -2 * model->least_rounding;
    s->work_limit = INT64_MAX;
    set_allowances(s);
    Node root = root_of(s);
    solve(s, &root);
    free(memory);
    return s->work;
}
