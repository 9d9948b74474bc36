/* Narrowing a node of the search by the relations and the budget. */

#pragma once
#include "relations.h"
#include "relaxation.h"

/* Narrows each range to the cells that are left, and to what the budget can pay for. */
static Box box_of(Search *s, Node *n) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    Box box = {n->range, ZEROS(uint8_t, m->variables), NEW(uint8_t, m->first_cell[m->variables])};
    EACH(v, m->variables) {
        Range cells = NONE;
        int count = 0, is_categorical = isnan(x->low[m->first_cell[v]]);
        FROM(c, n->first[v], n->first[v + 1])
            if (!IS_DEAD(n->belief[c])) {
                int cell = n->cell[c];
                if (count++, isnan(x->low[cell])) box.may_be_missing[v] = 1;
                else cells = hull(cells, (Range){x->low[cell], x->high[cell]});
            }
        if (is_categorical) {
            memset(box.is_possible + m->first_cell[v], 0, m->first_cell[v + 1] - m->first_cell[v]);
            FROM(c, n->first[v], n->first[v + 1])
                if (!IS_DEAD(n->belief[c])) box.is_possible[n->cell[c]] = 1 + (count == 1);
        }
        double most = m->norm == LINF ? s->budget : n->cost[n->cheapest[v]] + room(s, n);
        double reach = (m->norm == L0   ? (most < 1 ? 0 : INFINITY)
                        : m->norm == L2 ? sqrt(most)
                                        : most) *
                       (1 + 1e-9);
        if (x->down[v] > 0) {
            int may_move = reach > 0 || m->norm != L0, is_whole = m->is_whole[v] || !may_move;
            double low = x->clean[v] - reach / x->down[v], high = x->clean[v] + reach / x->up[v];
            cells.low = larger(cells.low, !may_move ? low : is_whole ? ceil(low) : next_value(s, v, low, -1));
            cells.high = smaller(cells.high, !may_move  ? high
                                             : is_whole ? floor(high)
                                                        : next_value(s, v, high, 1));
        }
        n->range[v] = (Range){larger(n->range[v].low, cells.low), smaller(n->range[v].high, cells.high)};
    }
    return box;
}

/* Rules out the cells that lie outside their variables' ranges, and raises the others' costs. */
static int keep_to_ranges(Search *s, Node *n) {
    const Sample *x = s->sample;
    EACH(v, s->model->variables)
        FROM(c, n->first[v], n->first[v + 1]) {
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
    EACH(v, m->variables) {
        if (!m->is_derived[v]) continue;
        int last = n->first[v + 1] - 1;
        box.range[v] = n->range[v];
        box.may_be_missing[v] = n->cell[last] == missing_cell(m, v) && !IS_DEAD(n->belief[last]);
    }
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
        EACH(k, m->constraints)
            if (!may_hold(s, k, box)) return 0;
        for (int k = -1; (k = broken_at_cheapest(s, n, k + 1)) >= 0;)
            EACH_INPUT(v, k) {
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
