/* The least change that meets a goal on a tree ensemble, by branch and bound. */

#include "problem.h"

#include "relations.h"

#include "local_search.h"
#include "relaxation.h"

#define MEMORY ((size_t)1 << 29)

static void explore(Search *s, Node n);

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
    while (k < m->constraints && may_hold(s, k, box)) k++;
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
        EACH(k, m->constraints) if (!may_hold(s, k, box)) return 0;
        for (int k = -1; (k = broken_at_cheapest(s, n, k + 1)) >= 0;) EACH_INPUT(v, k) {
            Range *range = n->range + v;
            if (box.may_be_missing[v] || !(range->low < range->high)) continue;
            if (isnan(range->low = first_possible(s, k, box, v, range->low, range->high))) return 0;
            if (isnan(range->high = first_possible(s, k, box, v, range->high, range->low))) return 0;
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
static void split_cells(Search *s, const Node *n, int v, int cut, int first) {
    EACH(turn, 2) {
        char *memory = s->memory;
        Node child = child_of(s, n);
        int is_upper = (first >= cut) != turn;
        FROM(c, is_upper ? n->first[v] : cut, is_upper ? cut : n->first[v + 1]) child.belief[c] = DEAD;
        explore(s, child);
        s->memory = memory;
    }
}

/* Splits the variable on which the trees' scores depend most, where that halves their steps. */
static int split_by_weight(Search *s, const Node *n) {
    int chosen = -1, cut = 0, favourite = 0;
    double most = 0, *weight = s->scratch[0];
    EACH(v, s->model->variables) {
        int first = n->first[v], last = -1, best = n->cheapest[v];
        while (IS_DEAD(n->belief[first])) first++;
        FROM(c, n->first[v], n->first[v + 1]) {
            weight[c] = 0;
            if (IS_DEAD(n->belief[c])) continue;
            if (last >= 0) weight[c] = fabs(n->own_value[c] - n->own_value[last]);
            if (n->belief[last = c] > n->belief[best]) best = c;
        }
        for (int k = n->first_slot[v]; k >= 0; k = n->slot[k].next) FROM(j, 1, n->slot[k].segments) {
            double step = fabs(n->slot[k].best[j] - n->slot[k].best[j - 1]);
            weight[n->slot[k].start[j]] += (IS_DEAD(-step) ? 0 : step) + s->model->least_rounding;
        }
        double total = 0, passed = 0;
        FROM(c, first + 1, last + 1) total += weight[c];
        if (total <= most) continue;
        most = total, chosen = v, favourite = best;
        for (cut = first + 1; (passed += weight[cut]) < total / 2;) cut++;
    }
    spend(s, 10 * n->slots + 10 * n->first[s->model->variables]);
    if (chosen >= 0) split_cells(s, n, chosen, cut, favourite);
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
static void split_by_leaves(Search *s, const Node *n, Point p) {
    const Model *m = s->model;
    EACH(tree, m->trees) for (int node = m->roots[tree], v; (v = m->variable[node]) != LEAF;) {
        int cut = cut_at(s, n, v, node);
        if (cut >= 0) return split_cells(s, n, v, cut, n->cheapest[v]);
        spend(s, 10 + n->first[v + 1] - n->first[v]);
        node = child(m, node, goes_right(m, node, p.cell[v]));
    }
}

/* Halves the range, of those that a broken constraint rests on, that spans the most cost. */
static void split_range(Search *s, const Node *n, Point p, int constraint) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    int chosen = -1;
    double widest = 0;
    EACH_INPUT(v, constraint) {
        Range range = n->range[v];
        int last = n->first[v + 1] - 1, cut = cut_at(s, n, v, -1);
        if (cut >= 0 && isnan(x->low[n->cell[last]]) && !IS_DEAD(n->belief[last]))
            return split_cells(s, n, v, last, n->cheapest[v]);
        if (cut >= 0 && isnan(p.value[v])) return split_cells(s, n, v, cut, n->cheapest[v]);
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
        explore(s, child);
        s->memory = memory;
    }
}

/* Lowers the bound while that pays. Returns whether it still allows a success. */
static int tighten(Search *s, Node *n, int least_sweeps) {
    double before = INFINITY;
    for (int turn = 1; sweep(s, n, turn % 2); turn++) {
        double excess = n->bound - s->threshold[s->way];
        if (excess > 0.8 * before && turn >= least_sweeps) return 1;
        before = excess;
    }
    return 0;
}

/* The payments settle round any multiplier, and then hold it. So at first, others are tried in large steps. */
static int tighten_afresh(Search *s, Node *n) {
    if (!tighten(s, n, 4)) return 0;
    double best = n->multiplier, lowest = n->bound, factor = 1.6;
    for (int trial = 0; best && trial < 8; trial++) {
        n->multiplier = best * factor, n->bound = INFINITY;
        if (!tighten(s, n, 4)) return 0;
        if (n->bound < lowest) best = n->multiplier, lowest = n->bound;
        else if (trial) break;
        else factor = 1 / factor;
    }
    n->multiplier = best, n->bound = INFINITY;
    return tighten(s, n, 2);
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

static void explore(Search *s, Node n) {
    int is_new = n.pair < 0;
    if (!propagate(s, &n) || !(is_new ? read_trees(s, &n, ~n.pair) : narrow(s, &n))) return;
    if (!account(s, &n) || !(is_new ? tighten_afresh(s, &n) : tighten(s, &n, 2))) return;
    offer_beliefs(s, &n);
    if (!account(s, &n)) return;
    Point p = cheapest_point(s, &n);
    int pair, broken = s->model->constraints ? broken_at_cheapest(s, &n, 0) : -1;
    double rounding;
    if (broken < 0 && (broken = first_broken(s, p)) < 0) EACH(v, s->model->variables) if (s->model->is_derived[v]) {
        int c = n.first[v];
        while (n.cell[c] < p.cell[v]) c++;
        if (n.cell[c] != p.cell[v] || IS_DEAD(n.belief[c])) return split_cells(s, &n, v, c, c);
        n.cheapest[v] = c;
    }
    if (margin_at(s, s->way, p.cell, &pair, &rounding) <= s->threshold[s->way]) {
        if (split_by_weight(s, &n)) return;
        if (pair != n.pair) return n.pair = ~pair, n.multiplier = 0, explore(s, n);
    } else {
        offer(s, p, n.range);
        if (n.least_cost > s->budget) return;
    }
    if (broken >= 0) split_range(s, &n, p, broken);
    else split_by_leaves(s, &n, p);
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

static void trim_best(Search *s) {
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
        FROM(c, m->first_cell[v], m->first_cell[v + 1]) if (x->cost[c] < INFINITY)
            most = larger(most, larger(price(s, v, c, x->low[c]), price(s, v, c, x->high[c])));
        whole = combined(m, whole, most);
    }
    return whole * (1 + 1e-9) + 1e-30;
}

/* Proves ever larger budgets, each meant to take three times the work of the last. So little work is repeated,
   and the lower bound rises until the work is done. A budget that takes far more is given up for a smaller. */
static void deepen(Search *s, const Node *root, double whole) {
    Sample *x = s->sample;
    double order = s->model->norm == L2 ? 2 : 1, step = 0.25, first = 0.5, last_work = 0, patience = 10;
    while (!is_settled(s, whole) && s->work < x->most_work) {
        double top = smaller(to_improve(s), x->focus ? x->focus * (1 + 1e-4) : whole), lower = x->lower;
        double budget = lower ? smaller(lower * pow(1 + step, order), top) : top * pow(first, order);
        double allowed = patience * larger(last_work, 1e6);
        if (s->model->norm == L0) budget = lower, allowed = INFINITY;
        int64_t before = s->work;
        WITHIN(smaller(allowed, x->most_work - s->work), prove(s, root, budget));
        double work = s->work - before, growth = last_work ? work / last_work : 3;
        if (x->lower > lower) {
            step = smaller(1, step * larger(0.5, smaller(2, log(3) / log(larger(growth, 1.01)))));
            last_work = work;
        } else if (s->model->norm == L0) return;
        else if (s->work += 1000, patience *= 2, lower) step = (pow(budget / lower, 1 / order) - 1) / 2;
        else first /= 4;
    }
}

static void solve(Search *s, const Node *root) {
    Sample *x = s->sample;
    double whole = whole_cost(s);
    WITHIN(x->most_work / 20, improve(s, root, 4));
    if (!is_settled(s, whole))
        WITHIN(smaller(x->most_work / 20, 2e7), prove(s, root, x->focus ? x->focus * (1 + 1e-4) : whole));
    if (!is_settled(s, whole)) WITHIN(x->most_work / 100, improve(s, root, 1 << 20));
    deepen(s, root, whole);
    if (!is_settled(s, whole)) WITHIN(x->most_work / 10, improve(s, root, 1 << 20));
    if (x->lower >= whole && x->upper == INFINITY) x->lower = INFINITY;
    if (x->upper < INFINITY) WITHIN(x->most_work / 10, trim_best(s));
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
    Node root = root_of(s);
    solve(s, &root);
    free(memory);
    return s->work;
}
