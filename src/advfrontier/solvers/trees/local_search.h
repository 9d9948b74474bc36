/* Judging a point, and a greedy search over the leaves that gives the first points. */

#pragma once
#include "relations.h"

/* The least margin among the pairs of a way, and which pair has it. `rounding` is what it may be off by. */
static double margin_at(Search *s, int way, const int32_t *cell, int *worst, double *rounding) {
    const Model *m = s->model;
    double scores[m->classes], least = INFINITY;
    memcpy(scores, m->base, sizeof scores);
    *rounding = 0;
    EACH(tree, m->trees) {
        int leaf = leaf_at(m, m->roots[tree], cell);
        *rounding += m->rounding[leaf];
        EACH(k, m->classes) scores[k] += m->values[leaf * m->classes + k];
    }
    EACH(k, s->sample->pairs) {
        const int32_t *pair = pair_of(s, way, k);
        double margin = scores[pair[0]] - scores[pair[1]] + *rounding;
        if (margin < least) least = margin, *worst = k;
    }
    spend(s, m->trees * (40 + m->classes));
    return least;
}

static int meets_goal(Search *s, Point p) {
    int worst;
    double rounding, margin = margin_at(s, s->way, p.cell, &worst, &rounding);
    if (margin <= s->threshold[s->way]) return 0;
    if (margin - rounding > 4 * s->model->least_rounding && !s->sample->always_asks) return 1;
    spend(s, 1000000);
    if (s->sample->is_success(p.cell, p.value)) return 1;
    /* A tie of exact leaves goes the same way wherever it occurs. */
    if (rounding == 0 && s->sample->pairs == 1 && margin <= s->model->least_rounding)
        s->threshold[s->way] = margin + s->model->least_rounding / 4;
    return 0;
}

static void keep(Search *s, Point p) {
    Sample *x = s->sample;
    memcpy(x->cell, p.cell, s->model->variables * sizeof *p.cell);
    memcpy(x->value, p.value, s->model->variables * sizeof *p.value);
    x->upper = cost_of(s, p);
    s->budget = smaller(s->budget, to_improve(s));
}

/* Keeps the point if, once it is repaired, it meets the goal and is cheaper than the best. */
static void offer(Search *s, Point given, const Range *ranges) {
    char *memory = s->memory;
    double most = to_improve(s) * (1 + 1e-10);
    Point p = copy_of(s, given);
    if (cost_of(s, p) <= most && repair(s, p, ranges) && cost_of(s, p) <= most && meets_goal(s, p))
        keep(s, p);
    s->memory = memory;
}

typedef struct {
    const Model *model;
    const int32_t *cell, *pair;
    double *gain, present;
} Neighbourhood;

static void add_gains(const Neighbourhood *n, int node, int v, int first, int last) {
    const Model *m = n->model;
    while (m->variable[node] != LEAF && m->variable[node] != v)
        node = child(m, node, goes_right(m, node, n->cell[m->variable[node]]));
    if (m->variable[node] == LEAF) {
        double gain = leaf_margin(m, node, n->pair) - n->present;
        n->gain[first] += gain, n->gain[last] -= gain;
        return;
    }
    int side = 0;
    FROM(k, m->first_turn[node], m->first_turn[node + 1]) {
        if (m->turns[k] >= last) break;
        if (m->turns[k] > first)
            add_gains(n, child(m, node, side), v, first, m->turns[k]), first = m->turns[k];
        side ^= 1;
    }
    add_gains(n, child(m, node, side), v, first, last);
}

/* For every cell at once, what moving its variable there would add to a pair's margin. */
static double *gains_at(Search *s, const int32_t *cell, const int32_t *pair) {
    const Model *m = s->model;
    int cells = m->first_cell[m->variables], *seen_in = ZEROS(int, m->variables), steps = 0;
    Neighbourhood n = {m, cell, pair, ZEROS(double, cells + 1), 0};
    EACH(tree, m->trees) {
        n.present = leaf_margin(m, leaf_at(m, m->roots[tree], cell), pair);
        for (int node = m->roots[tree], v; (v = m->variable[node]) != LEAF; steps++) {
            if (seen_in[v] != tree + 1) add_gains(&n, node, v, m->first_cell[v], m->first_cell[v + 1]);
            seen_in[v] = tree + 1;
            node = child(m, node, goes_right(m, node, cell[v]));
        }
    }
    FROM(c, 1, cells) n.gain[c] += n.gain[c - 1];
    spend(s, 60 * steps + 8 * cells);
    return n.gain;
}

static double uniform(Search *s) {
    s->random = s->random * 6364136223846793005u + 1442695040888963407u; /* Knuth's MMIX */
    return (s->random >> 11) * 0x1p-53;
}

/* Takes the moves that gain most for their cost until the goal is met, and then those that save most. */
static void descend(Search *s, int32_t *cell, const uint8_t *is_fixed, const Range *ranges) {
    const Model *m = s->model;
    const double *cost = s->sample->cost, fee = uniform(s) * uniform(s) * 0.3;
    EACH(step, 4 * m->variables + 8) {
        char *memory = s->memory;
        int pair, v_best = -1, c_best = 0, v_final = -1, c_final = 0;
        double rounding, total = 0, sum = 0, best = 0, saving = -INFINITY, upper = s->sample->upper;
        double missing = 4 * m->least_rounding - margin_at(s, s->way, cell, &pair, &rounding);
        missing += rounding;
        double *gain = gains_at(s, cell, pair_of(s, s->way, pair));
        EACH(v, m->variables) total = combined(m, total, cost[cell[v]]), sum += cost[cell[v]];
        double least_cost = fee * (upper < INFINITY ? upper : sum) + 1e-9;
        EACH(v, m->variables)
            FROM(c, m->first_cell[v], is_fixed[v] ? 0 : m->first_cell[v + 1]) {
                double extra = cost[c] - cost[cell[v]];
                if (gain[c] > missing && -extra > saving) saving = -extra, v_final = v, c_final = c;
                if (m->norm == LINF) extra = larger(cost[c] - total, 0);
                double worth = smaller(gain[c], missing) / (larger(extra, 0) + least_cost);
                if (worth > best && gain[c] > 4 * m->least_rounding && total + extra < 1.3 * upper)
                    best = worth, v_best = v, c_best = c;
            }
        if (missing < 0) v_best = saving > 0 ? v_final : -1, c_best = c_final;
        if (v_final >= 0 && (missing >= 0 || v_best < 0)) {
            Point p = point_in(s, cell);
            p.value[v_final] = nearest(s->sample, v_final, p.cell[v_final] = c_final, -INFINITY, INFINITY);
            offer(s, p, ranges);
        }
        s->memory = memory;
        if (v_best < 0) return;
        cell[v_best] = c_best;
    }
}

/* From the clean input, or from the best point with some of its moves taken back and barred. */
static void search_locally(Search *s, int is_from_best, const Range *ranges) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    char *memory = s->memory;
    int32_t *cell = COPY(int32_t, is_from_best ? x->cell : x->own, m->variables);
    uint8_t *is_fixed = COPY(uint8_t, m->is_derived, m->variables);
    double share = 0.1 + 0.6 * uniform(s);
    EACH(v, m->variables)
        if (cell[v] != x->own[v] && !is_fixed[v] && uniform(s) < share)
            cell[v] = x->own[v], is_fixed[v] = uniform(s) < 0.5;
    descend(s, cell, is_fixed, ranges);
    s->memory = memory;
}

/* Moves one variable of the best point as far back towards its clean value as it can. Returns whether it did.
 */
static int trim_variable(Search *s, int v) {
    const Sample *x = s->sample;
    Point p = copy_of(s, (Point){x->cell, x->value});
    int own = x->own[v], last = p.cell[v], pair, tries = 0;
    int step = isnan(p.value[v] + x->low[own]) && last != own ? last - own : last < own ? -1 : 1;
    if (last == own && !(fabs(p.value[v] - x->clean[v]) > 0)) return 0;
    double rounding, margin = margin_at(s, s->way, p.cell, &pair, &rounding);
    double *gain = gains_at(s, p.cell, pair_of(s, s->way, pair));
    for (int c = own; c != last + step && tries < 8; c += step) {
        if (x->cost[c] == INFINITY || margin + gain[c] <= s->threshold[s->way]) continue;
        p.cell[v] = c, p.value[v] = nearest(x, v, c, -INFINITY, INFINITY), tries++;
        if (c == last && !(fabs(p.value[v] - x->value[v]) > 0)) break;
        if (first_broken(s, p) < 0 && meets_goal(s, p)) {
            keep(s, p);
            return 1;
        }
    }
    return 0;
}

/* Takes back what the best point can do without, which in l0 and linf its cost does not ask for. */
static void trim(Search *s) {
    char *memory = s->memory;
    for (int has_moved = 1; has_moved;) {
        has_moved = 0;
        EACH(v, s->model->variables) {
            has_moved |= !s->model->is_derived[v] && trim_variable(s, v);
            s->memory = memory;
        }
    }
}
