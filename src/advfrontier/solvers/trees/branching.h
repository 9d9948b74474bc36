/* Depth-first branch and bound within one budget, and for one way of meeting the goal. */

#pragma once
#include "local_search.h"
#include "propagation.h"

static void explore(Search *s, Node n);

static Node child_of(Search *s, const Node *n) {
    int variables = s->model->variables, cells = n->first[variables];
    Node child = *n;
    child.belief = COPY(double, n->belief, cells), child.cheapest = NEW(int, variables);
    if (s->model->constraints)
        child.cost = COPY(double, n->cost, cells), child.range = COPY(Range, n->range, variables);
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
        for (int k = n->first_slot[v]; k >= 0; k = n->slot[k].next)
            FROM(j, 1, n->slot[k].segments) {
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
    FROM(c, n->first[v], n->first[v + 1])
        if (c != own && !IS_DEAD(n->belief[c]))
            if (node < 0 ||
                goes_right(s->model, node, n->cell[c]) != goes_right(s->model, node, n->cell[own]))
                return c > own ? c : c + 1;
    return -1;
}

/* For a point that the model has not taken for a success. Others that reach its leaves are none either. */
static void split_by_leaves(Search *s, const Node *n, Point p) {
    const Model *m = s->model;
    EACH(tree, m->trees)
        for (int node = m->roots[tree], v; (v = m->variable[node]) != LEAF;) {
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
        double width =
            (range.high - range.low) * (x->up[v] > 0 ? x->up[v] + x->down[v] : 1 / (fabs(x->clean[v]) + 1));
        if (m->norm == L0 && width > 0 && holds_value(range, x->clean[v])) width = INFINITY;
        if (!isnan(p.value[v]) && width > widest) widest = width, chosen = v;
    }
    if (chosen < 0) return;
    Range range = n->range[chosen];
    double clean = x->clean[chosen], middle = halfway(s, chosen, range.low, range.high);
    if (widest == INFINITY)
        middle = clean < range.high ? clean : larger(next_value(s, chosen, clean, -1), range.low);
    EACH(turn, 2) {
        char *memory = s->memory;
        Node child = child_of(s, n);
        if ((p.value[chosen] > middle) != turn)
            child.range[chosen].low = smaller(next_value(s, chosen, middle, 1), range.high);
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

/* The payments settle round any multiplier, and then hold it. So at first, others are tried in large steps.
 */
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
        FROM(c, n->first[v], n->first[v + 1])
            if (n->belief[c] > n->belief[best]) best = c;
        p.value[v] = nearest(s->sample, v, p.cell[v] = n->cell[best], n->range[v].low, n->range[v].high);
    }
    offer(s, p, n->range);
}

/* Any cell of a derived variable is free, so its cheapest is that of its value. If that has been ruled out,
   this searches the cells on either side, and returns 0. */
static int follow_derived(Search *s, Node *n, Point p) {
    EACH(v, s->model->variables) {
        if (!s->model->is_derived[v]) continue;
        int c = n->first[v];
        while (n->cell[c] < p.cell[v]) c++; /* it is within the range of those that are left */
        if (n->cell[c] != p.cell[v] || IS_DEAD(n->belief[c])) {
            split_cells(s, n, v, c, c);
            return 0;
        }
        n->cheapest[v] = c;
    }
    return 1;
}

/* Unless the bound rules the node out, its cheapest point is either its answer or fails for some reason.
   That reason decides how the node is split. */
static void explore(Search *s, Node n) {
    int is_new = !n.tree;
    if (!propagate(s, &n) || !(is_new ? read_trees(s, &n) : narrow(s, &n))) return;
    if (!account(s, &n) || !(is_new ? tighten_afresh(s, &n) : tighten(s, &n, 2))) return;
    offer_beliefs(s, &n);
    if (!account(s, &n)) return;
    Point p = cheapest_point(s, &n);
    int pair, broken = s->model->constraints ? broken_at_cheapest(s, &n, 0) : -1;
    double rounding;
    if (broken < 0) broken = first_broken(s, p);
    if (broken < 0 && !follow_derived(s, &n, p)) return;
    if (margin_at(s, s->way, p.cell, &pair, &rounding) <= s->threshold[s->way]) {
        if (split_by_weight(s, &n)) return;
        if (pair != n.pair) {
            n.pair = pair, n.tree = NULL, n.multiplier = 0;
            return explore(s, n);
        }
    } else {
        offer(s, p, n.range);
        if (n.least_cost > s->budget) return;
    }
    if (broken >= 0) split_range(s, &n, p, broken);
    else split_by_leaves(s, &n, p);
}
