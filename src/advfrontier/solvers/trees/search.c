/* The least change that meets a goal on a tree ensemble, by branch and bound. */

#include "problem.h"
#include <stdio.h>
static double SHARE, RATE, DECAY, MODE, GAIN, TAU, FIRST, LS, VERBOSE, ROOTS, POW;
static double knob(const char *name, double usual) { char *t = getenv(name); return t ? atof(t) : usual; }
static long NODES, SWEEPS;
#include "relations.h"

#include "local_search.h"
#include "relaxation.h"

#define MEMORY ((size_t)1 << 29)

static void explore(Search *s, Node n, int depth);

static Box box_of(Search *s, Node *n) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    Box box = {n->range, ZEROS(uint8_t, m->variables), NEW(uint8_t, m->first_cell[m->variables])};
    EACH(v, m->variables) {
        Range cells = NONE;
        int count = 0, is_categorical = isnan(x->low[m->first_cell[v]]);
        FROM(c, n->first[v], n->first[v + 1]) if (!IS_DEAD(n->belief[c])) {
            int cell = n->cell[c];
            if (count++, isnan(x->low[cell])) box.may_be_missing[v] = 1;
            else cells = hull(cells, (Range){x->low[cell], x->high[cell]});
        }
        if (is_categorical) {
            memset(box.is_possible + m->first_cell[v], 0, m->first_cell[v + 1] - m->first_cell[v]);
            FROM(c, n->first[v], n->first[v + 1]) if (!IS_DEAD(n->belief[c])) box.is_possible[n->cell[c]] = 1 + (count == 1);
        }
        double most = m->norm == LINF ? s->budget : n->cost[n->cheapest[v]] + room(s, n);
        double reach = (m->norm == L0 ? (most < 1 ? 0 : INFINITY) : m->norm == L2 ? sqrt(most) : most) * (1 + 1e-9);
        if (x->down[v] > 0) {
            int may_move = reach > 0 || m->norm != L0, is_whole = m->is_whole[v] || !may_move;
            double low = x->clean[v] - reach / x->down[v], high = x->clean[v] + reach / x->up[v];
            cells.low = larger(cells.low, !may_move ? low : is_whole ? ceil(low) : next_value(s, v, low, -1));
            cells.high = smaller(cells.high, !may_move ? high : is_whole ? floor(high) : next_value(s, v, high, 1));
        }
        n->range[v] = (Range){larger(n->range[v].low, cells.low), smaller(n->range[v].high, cells.high)};
    }
    return box;
}

/* Rules out the cells that lie outside their variables' ranges, and raises the others' costs. */
static int keep_to_ranges(Search *s, Node *n) {
    const Sample *x = s->sample;
    EACH(v, s->model->variables) FROM(c, n->first[v], n->first[v + 1]) {
        int cell = n->cell[c];
        Range range = n->range[v];
        if (isnan(x->low[cell])) continue;
        if (larger(range.low, x->low[cell]) > smaller(range.high, x->high[cell])) n->belief[c] = DEAD;
        else n->cost[c] = price(s, v, cell, nearest(x, v, cell, range.low, range.high));
    }
    return account(s, n);
}

static Point cheapest_point(Search *s, const Node *n) {
    int variables = s->model->variables;
    Point p = {NEW(int32_t, variables), NEW(double, variables)};
    EACH(v, variables) {
        p.cell[v] = n->cell[n->cheapest[v]];
        p.value[v] = nearest(s->sample, v, p.cell[v], n->range[v].low, n->range[v].high);
    }
    return p;
}

/* The first constraint, from `first` on, that the node's cheapest point breaks, or -1. */
static int broken_at_cheapest(Search *s, const Node *n, int first) {
    const Model *m = s->model;
    char *memory = s->memory;
    Point p = cheapest_point(s, n);
    Box box = box_at(s, p);
    int k = first;
    EACH(v, m->variables) if (m->is_derived[v]) box.range[v] = n->range[v];
    while (k < m->constraints && may_hold(s, k, box, 0)) k++;
    s->memory = memory;
    return k < m->constraints ? k : -1;
}

/* Narrows the ranges by the constraints that the cheapest point breaks. Returns whether any point is left. */
static int propagate(Search *s, Node *n) {
    const Model *m = s->model;
    if (!m->constraints) return account(s, n);
    if (!keep_to_ranges(s, n)) return 0;
    EACH(round, 4) {
        Box box = box_of(s, n);
        double before = n->least_cost;
        EACH(k, m->constraints) if (!may_hold(s, k, box, 0)) return 0;
        for (int k = -1; (k = broken_at_cheapest(s, n, k + 1)) >= 0;) EACH_INPUT(v, k) {
            Range *range = n->range + v;
            if (box.may_be_missing[v] || !(range->low < range->high)) continue;
            if (isnan(range->low = first_possible(s, k, box, v, range->low, range->high, 0))) return 0;
            if (isnan(range->high = first_possible(s, k, box, v, range->high, range->low, 0))) return 0;
        }
        if (!keep_to_ranges(s, n)) return 0;
        if (n->least_cost <= before + 0.01 * s->budget) break;
    }
    return 1;
}

static Node child_of(Search *s, const Node *n) {
    int variables = s->model->variables, cells = n->first[variables];
    Node child = *n;
    child.belief = COPY(double, n->belief, cells), child.cheapest = NEW(int, variables);
    if (s->model->constraints) child.cost = COPY(double, n->cost, cells), child.range = COPY(Range, n->range, variables);
    return child;
}

/* Searches the variable's cells before `cut` and those from it on, beginning with the side of `first`. */
static void split_cells(Search *s, const Node *n, int v, int cut, int first, int depth) {
    EACH(turn, 2) {
        char *memory = s->memory;
        Node child = child_of(s, n);
        int is_upper = (first >= cut) != turn;
        FROM(c, is_upper ? n->first[v] : cut, is_upper ? cut : n->first[v + 1]) child.belief[c] = DEAD;
        explore(s, child, depth + 1);
        s->memory = memory;
    }
}

/* Splits a variable where many trees turn on it, and the relaxation leaves both sides open. */
static int split_by_beliefs(Search *s, Node *n, int depth) {
    int chosen = -1, cut = 0, favourite = 0;
    double most = 0, scale = TAU * (n->bound - s->threshold[s->way]), *weight = n->cut_weight;
    EACH(v, s->model->variables) {
        int first = n->first[v], last = n->first[v + 1], best = first, previous = -1;
        FROM(c, first, last) {
            weight[c] = 0;
            if (IS_DEAD(n->belief[c])) continue;
            if (previous >= 0) weight[c] = fabs(n->own_value[c] - n->own_value[previous]) * ROOTS;
            if (previous = c, n->belief[c] > n->belief[best]) best = c;
        }
        for (int k = n->first_slot[v]; k >= 0; k = n->slot[k].next) FROM(j, 1, n->slot[k].segments) {
            double step = fabs(n->slot[k].best[j] - n->slot[k].best[j - 1]);
            weight[n->slot[k].start[j]] += (step < -DEAD / 2 ? step : 0) + 1e-9;
        }
        double total = 0, rival = DEAD, passed = 0;
        FROM(c, first + 1, best + 1) rival = larger(rival, n->belief[c - 1]), weight[c] *= IS_DEAD(rival) ? 0 : pow(1 - rival / scale, -POW);
        rival = DEAD;
        for (int c = last - 1; c > best; c--) rival = larger(rival, n->belief[c]), weight[c] *= IS_DEAD(rival) ? 0 : pow(1 - rival / scale, -POW);
        FROM(c, first + 1, last) total += weight[c];
        if (total <= most) continue;
        most = total, chosen = v, favourite = best;
        for (cut = first + 1; (passed += weight[cut]) < total / 2;) cut++;
    }
    spend(s, 20 * n->slots + 30 * n->first[s->model->variables]);
    if (chosen >= 0) split_cells(s, n, chosen, cut, favourite, depth);
    return chosen >= 0;
}

/* A cut between the variable's cheapest cell and another that goes the other way at this split, or at any. */
static int cut_at(const Search *s, const Node *n, int v, int node) {
    int own = n->cheapest[v];
    FROM(c, n->first[v], n->first[v + 1]) if (c != own && !IS_DEAD(n->belief[c]))
        if (node < 0 || goes_right(s->model, node, n->cell[c]) != goes_right(s->model, node, n->cell[own]))
            return c > own ? c : c + 1;
    return -1;
}

/* For a point that the model has not taken for a success. Others that reach its leaves are none either. */
static void split_by_leaves(Search *s, const Node *n, Point p, int depth) {
    const Model *m = s->model;
    EACH(tree, m->trees) for (int node = m->roots[tree], v; (v = m->variable[node]) != LEAF;) {
        int cut = cut_at(s, n, v, node);
        if (cut >= 0) return split_cells(s, n, v, cut, n->cheapest[v], depth);
        spend(s, 10 + n->first[v + 1] - n->first[v]);
        node = child(m, node, goes_right(m, node, p.cell[v]));
    }
}

/* Halves the range, of those that a broken constraint rests on, that spans the most cost. */
static void split_range(Search *s, const Node *n, Point p, int constraint, int depth) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    int chosen = -1;
    double widest = 0;
    EACH_INPUT(v, constraint) {
        Range range = n->range[v];
        int last = n->first[v + 1] - 1, cut = cut_at(s, n, v, -1);
        if (cut >= 0 && isnan(x->low[n->cell[last]]) && !IS_DEAD(n->belief[last]))
            return split_cells(s, n, v, last, n->cheapest[v], depth);
        if (cut >= 0 && isnan(p.value[v])) return split_cells(s, n, v, cut, n->cheapest[v], depth);
        double width = (range.high - range.low) * (x->up[v] > 0 ? x->up[v] + x->down[v] : 1 / (fabs(x->clean[v]) + 1));
        if (m->norm == L0 && width > 0 && holds_value(range, x->clean[v])) width = INFINITY;
        if (!isnan(p.value[v]) && width > widest) widest = width, chosen = v;
    }
    if (chosen < 0) return;
    Range range = n->range[chosen];
    double clean = x->clean[chosen], middle = halfway(s, chosen, range.low, range.high);
    if (widest == INFINITY) middle = clean < range.high ? clean : next_value(s, chosen, clean, -1);
    EACH(turn, 2) {
        char *memory = s->memory;
        Node child = child_of(s, n);
        if ((p.value[chosen] > middle) != turn) child.range[chosen].low = next_value(s, chosen, middle, 1);
        else child.range[chosen].high = middle;
        explore(s, child, depth + 1);
        s->memory = memory;
    }
}

/* Lowers the bound while that pays. Returns whether it still allows a success. */
static int tighten(Search *s, Node *n, int depth) {
    double before = INFINITY;
    for (int turn = 0;; turn++) {
        SWEEPS++;
        if (!sweep(s, n, turn)) return 0;
        double gap = n->lowest - s->threshold[s->way];
        if (before - gap < GAIN * gap && turn >= (depth ? 1 : FIRST)) return 1;
        before = smaller(before, gap);
    }
}

static void offer_beliefs(Search *s, const Node *n) {
    Point p = cheapest_point(s, n);
    EACH(v, s->model->variables) {
        int best = n->cheapest[v];
        FROM(c, n->first[v], n->first[v + 1]) if (n->belief[c] > n->belief[best]) best = c;
        p.value[v] = nearest(s->sample, v, p.cell[v] = n->cell[best], n->range[v].low, n->range[v].high);
    }
    offer(s, p, n->range);
}

static void explore(Search *s, Node n, int depth) {
    NODES++;
    if (!propagate(s, &n) || !(n.pair < 0 ? read_trees(s, &n, ~n.pair) : narrow(s, &n))) return;
    if (!account(s, &n) || !tighten(s, &n, depth)) return;
    offer_beliefs(s, &n);
    if (!account(s, &n)) return;
    Point p = cheapest_point(s, &n);
    int pair, broken = s->model->constraints ? broken_at_cheapest(s, &n, 0) : -1;
    double rounding;
    if (broken < 0) first_broken(s, p, 0);
    if (margin_at(s, s->way, p.cell, &pair, &rounding) <= s->threshold[s->way]) {
        if (split_by_beliefs(s, &n, depth)) return;
        if (pair != n.pair) return n.pair = ~pair, n.multiplier = 0, explore(s, n, depth);
    } else {
        offer(s, p, n.range);
        if (n.least_cost > s->budget) return;
    }
    if (broken >= 0) split_range(s, &n, p, broken, depth);
    else split_by_leaves(s, &n, p, depth);
}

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
            if (x->cost[c] < INFINITY && !isnan(x->low[c])) n.range[v] = hull(n.range[v], (Range){x->low[c], x->high[c]});
        }
    }
    n.pair = ~0;
    return n;
}

/* What follows a step that ran out of work or memory goes on from here. */
#define WITHIN(work_allowed, step)                                                                           \
    do {                                                                                                     \
        jmp_buf out_of_work;                                                                                 \
        char *memory = s->memory;                                                                            \
        s->out_of_work = &out_of_work, s->work_limit = s->work + (work_allowed);                             \
        if (!setjmp(out_of_work)) step;                                                                      \
        s->memory = memory;                                                                                  \
    } while (0)

static void improve(Search *s, const Node *root, int starts) {
    EACH(start, starts) EACH(way, s->sample->ways) {
        if (s->sample->upper <= larger(s->sample->focus, s->sample->lower)) return;
        s->way = way;
        search_locally(s, s->sample->upper < INFINITY && start % 4, root->range);
    }
}

/* Finds the cheapest point within a budget, or proves that there is none. */
static void prove(Search *s, const Node *root, double budget) {
    Sample *x = s->sample;
    s->budget = smaller(budget, x->upper * (1 - s->model->gap));
    if (s->model->norm == L0) s->budget = floor(s->budget);
    EACH(way, x->ways) {
        char *memory = s->memory;
        s->way = way;
        explore(s, child_of(s, root), 0);
        s->memory = memory;
    }
    x->lower = larger(x->lower, s->model->norm == L0 && s->budget >= 0 ? floor(s->budget) + 1 : s->budget);
}

static void trim_best(Search *s, const Node *root) {
    int pair;
    double rounding;
    for (s->way = 0; s->way < s->sample->ways; s->way++)
        if (margin_at(s, s->way, s->sample->cell, &pair, &rounding) > s->threshold[s->way]) return trim(s, root->range);
}

static int is_settled(const Search *s) {
    const Sample *x = s->sample;
    return x->lower >= x->upper * (1 - s->model->gap) || x->upper <= x->focus || (x->focus && x->lower > x->focus);
}

static void solve(Search *s, const Node *root) {
    const Model *m = s->model;
    Sample *x = s->sample;
    double whole = 0, order = m->norm == L2 ? 2 : 1, step = 0.25, last_work = 0;
    EACH(v, m->variables) {
        double most = 0;
        FROM(c, m->first_cell[v], m->first_cell[v + 1]) if (x->cost[c] < INFINITY)
            most = larger(most, larger(price(s, v, c, x->low[c]), price(s, v, c, x->high[c])));
        whole = combined(m, whole, most);
    }
    whole = whole * (1 + 1e-9) + 1e-30;
    WITHIN(x->most_work / 20, improve(s, root, 4));
    if (x->focus && !is_settled(s)) WITHIN(x->most_work / 50, prove(s, root, x->focus * (1 + 1e-4)));
    else if (!is_settled(s)) WITHIN(x->most_work / 200, prove(s, root, whole));
    if (!is_settled(s) && x->lower < whole) WITHIN(x->most_work * LS, improve(s, root, 1000));
    if (VERBOSE) printf("LS %g work %ld\n", x->upper, s->work);
    while (!is_settled(s) && x->lower < whole && s->work < x->most_work) {
        double top = smaller(x->upper, x->focus ? x->focus * (1 + 1e-4) : whole), lower = x->lower;
        double budget = lower ? lower * pow(1 + step, order) : top * pow(0.5, order);
        if (m->norm == L0) budget = lower;
        else if (budget * pow(1 + step / 2, order) > top) budget = top;
        int64_t before = s->work;
        NODES = SWEEPS = 0;
        WITHIN(x->most_work - s->work, prove(s, root, budget));
        if (VERBOSE) printf("  budget %g upper %g lower %g work %.1fM nodes %ld sweeps %ld\n", budget, x->upper, x->lower, (s->work - before) / 1e6, NODES, SWEEPS);
        if (x->lower == lower) break;
        double growth = last_work ? (s->work - before) / last_work : 3;
        last_work = s->work - before;
        step = smaller(1, step * larger(0.5, smaller(2, log(3) / log(larger(growth, 1.01)))));
    }
    if (x->lower >= whole && x->upper == INFINITY) x->lower = INFINITY;
    if (x->upper < INFINITY) WITHIN(x->most_work / 10, trim_best(s, root));
}

/* Goes on from the sample's `lower` and `upper`. Returns the work done, or -1 without memory. */
int64_t search(const Model *model, Sample *sample) {
    SHARE = knob("SHARE", 1), RATE = knob("RATE", 0.1), DECAY = knob("DECAY", 0.1), MODE = knob("MODE", 0), GAIN = knob("GAIN", 0.15);
    TAU = knob("TAU", 0.1), FIRST = knob("FIRST", 10), LS = knob("LS", 0.01), VERBOSE = knob("VERBOSE", 0), ROOTS = knob("ROOTS", 1), POW = knob("POW", 2);
    char *memory = malloc(MEMORY);
    if (!memory) return -1;
    jmp_buf out_of_memory;
    Search state = {model, sample, memory, memory + MEMORY, .out_of_work = &out_of_memory}, *s = &state;
    if (setjmp(out_of_memory)) return free(memory), -1;
    s->threshold = NEW(double, sample->ways);
    EACH(way, sample->ways) s->threshold[way] = -model->least_rounding / 4;
    Node root = root_of(s);
    solve(s, &root);
    free(memory);
    fflush(stdout);
    return s->work;
}
