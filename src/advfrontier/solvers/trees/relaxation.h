/* An upper bound on a margin within a part of the search space and the budget.

   Each tree chooses its own best leaf and pays the variables for the cells that it needs. Each variable
   chooses the cell that earns most, less a multiple of its cost. Any payments give a bound, by Lagrangian
   duality, and coordinate descent lowers it one variable at a time, as in max-sum diffusion (Werner, 2007).
 */

#pragma once
#include "problem.h"

#define DEAD (-1e30)
#define IS_DEAD(score) ((score) < DEAD / 2)
static const double PENALTY[] = {DEAD, 0};
/* Of a variable's beliefs, for its trees. What it keeps lets the multiplier move. */
static const double SHARE = 0.97;

typedef struct {
    int variable, segments, leaves, next; /* `next` is the variable's next slot, or -1 */
    int *start;                           /* of each segment of cells, and the end of the last */
    uint8_t *allows;                      /* [segments, leaves] */
    double *score, *pay;                  /* of each leaf; the scores are the tree's */
    double *best;                         /* the tree's best score in each segment, were this variable free */
} Slot;                                   /* one variable in one tree */

typedef struct {
    int leaves, first_slot, slots;
    double *value, *score;
} Tree;

typedef struct {
    int *first, *cell; /* the cells that are left, one variable after another */
    double *cost;
    double *own_value;     /* from the trees that read no other variable */
    double *belief;        /* by how much each is worse than its variable's best; DEAD once ruled out */
    double *earnings;      /* the trees' payments, with the own value */
    double *best_earnings; /* of each variable, less the multiple of the cost */
    Range *range;          /* of each variable's values, if there are constraints */
    int *cheapest;
    double *extra; /* the least further cost of the cells from here on, away from the cheapest */
    double least_cost;
    int trees, slots, *first_slot, pair;
    Tree *tree; /* none until they are read */
    Slot *slot;
    double constant, multiplier, bound;
    int64_t size; /* the work of a sweep */
} Node;           /* a part of the search space */

static inline double room(const Search *s, const Node *n) {
    return s->model->norm == LINF ? 0 : s->budget * (1 + 1e-12) - n->least_cost;
}

static inline double extra_cost(const Node *n, int v, int first, int last) {
    return first >= last            ? INFINITY
           : last <= n->cheapest[v] ? n->extra[last - 1]
           : first > n->cheapest[v] ? n->extra[first]
                                    : 0;
}

/* Finds the cheapest cells, and rules out those past the budget. Returns whether any point is left. */
static int account(Search *s, Node *n) {
    const Model *m = s->model;
    n->least_cost = 0;
    EACH(v, m->variables) {
        int best = -1;
        FROM(c, n->first[v], n->first[v + 1])
            if (!IS_DEAD(n->belief[c]) && (best < 0 || n->cost[c] < n->cost[best])) best = c;
        if (best < 0) return 0;
        n->least_cost = combined(m, n->least_cost, n->cost[n->cheapest[v] = best]);
    }
    if (n->least_cost > s->budget) return 0;
    EACH(v, m->variables) {
        double most = m->norm == LINF ? s->budget : n->cost[n->cheapest[v]] + room(s, n);
        FROM(c, n->first[v], n->first[v + 1])
            if (n->cost[c] > most) n->belief[c] = DEAD;
    }
    spend(s, 4 * n->first[m->variables] + 8 * m->variables);
    return 1;
}

/* The cells of `from` that are not ruled out, and no trees yet. `place` gets each old cell's new place. */
static Node with_cells_of(Search *s, const Node *from, int *place) {
    int variables = s->model->variables, count = 0, old = from->first[variables];
    EACH(c, old + 1) place[c] = count, count += c < old && !IS_DEAD(from->belief[c]);
    Node n = *from;
    n.first = NEW(int, variables + 1), n.cell = NEW(int, count), n.cheapest = NEW(int, variables);
    n.cost = NEW(double, count), n.own_value = NEW(double, count), n.extra = NEW(double, count);
    n.belief = ZEROS(double, count), n.earnings = ZEROS(double, count + 1);
    n.best_earnings = NEW(double, variables), n.first_slot = NEW(int, variables);
    n.trees = n.slots = n.size = 0;
    EACH(c, old)
        if (place[c + 1] > place[c])
            n.cell[place[c]] = from->cell[c], n.cost[place[c]] = from->cost[c],
            n.own_value[place[c]] = from->own_value[c];
    EACH(v, variables + 1) n.first[v] = place[from->first[v]];
    EACH(v, variables) {
        int cheapest = n.cheapest[v] = place[from->cheapest[v]];
        double scale = s->model->norm != LINF, least = INFINITY;
        FROM(c, n.first[v], cheapest + 1)
            n.extra[c] = scale * ((least = smaller(least, n.cost[c])) - n.cost[cheapest]);
        least = INFINITY;
        for (int c = n.first[v + 1] - 1; c > cheapest; c--)
            n.extra[c] = scale * ((least = smaller(least, n.cost[c])) - n.cost[cheapest]);
        n.first_slot[v] = -1;
    }
    return n;
}

/* Adds what is left of a tree, whose slots' cells are now at `place`. Returns whether any leaf is left. */
static int add_tree(Search *s, Node *n, const Tree *from, const Slot *slots, const int *place,
                    double least_score) {
    int leaves = 0, old = from->leaves, *kept = s->places;
    double *extra = s->scratch[0], *here = s->scratch[1], most = room(s, n);
    EACH(l, old) extra[l] = from->score[l] < least_score ? INFINITY : 0;
    EACH(k, from->slots) {
        const Slot *slot = slots + k;
        EACH(l, old) here[l] = INFINITY;
        EACH(j, slot->segments) {
            double cost = extra_cost(n, slot->variable, place[slot->start[j]], place[slot->start[j + 1]]);
            const uint8_t *allows = slot->allows + j * old;
            if (cost <= most)
                EACH(l, old) here[l] = smaller(here[l], allows[l] ? cost : INFINITY);
        }
        EACH(l, old) extra[l] += here[l];
        s->work += 30 + 3 * old * (slot->segments + 1);
    }
    EACH(l, old) kept[leaves] = l, leaves += extra[l] <= most;
    if (!leaves) return 0;

    char *memory = s->memory;
    Tree tree = {leaves, n->slots, 0, NEW(double, leaves), NEW(double, leaves)};
    double top = DEAD, bottom = -DEAD;
    EACH(l, leaves) {
        tree.score[l] = tree.value[l] = from->value[kept[l]];
        top = larger(top, tree.value[l]), bottom = smaller(bottom, tree.value[l]);
    }
    EACH(k, from->slots) {
        const Slot *was = slots + k;
        char *before = s->memory;
        Slot slot = {
            was->variable, 0, leaves, -1, NEW(int, was->segments + 1), NEW(uint8_t, was->segments *leaves),
            tree.score};
        EACH(j, was->segments) {
            int first = place[was->start[j]], last = place[was->start[j + 1]], differs = !slot.segments;
            if (first == last) continue;
            uint8_t *allows = slot.allows + slot.segments * leaves;
            const uint8_t *previous = differs ? allows : allows - leaves;
            EACH(l, leaves) allows[l] = was->allows[j * old + kept[l]], differs |= allows[l] ^ previous[l];
            if (differs) slot.start[slot.segments++] = first;
        }
        if (slot.segments == 1) {
            s->memory = before;
            continue;
        }
        slot.start[slot.segments] = n->first[slot.variable + 1];
        slot.pay = NEW(double, leaves), slot.best = NEW(double, slot.segments);
        EACH(l, leaves) tree.score[l] -= slot.pay[l] = was->pay ? was->pay[kept[l]] : 0;
        n->slot[tree.first_slot + tree.slots++] = slot;
    }
    if (tree.slots > 1 && (top > bottom || slots->pay)) {
        FROM(k, tree.first_slot, tree.first_slot + tree.slots) {
            n->slot[k].next = n->first_slot[n->slot[k].variable], n->first_slot[n->slot[k].variable] = k;
            n->size += 40 + 2 * leaves * (n->slot[k].segments + 1);
        }
        n->slots += tree.slots, n->tree[n->trees++] = tree;
        return 1;
    }
    const Slot *only = n->slot + tree.first_slot;
    if (tree.slots != 1) n->constant += top;
    else
        EACH(j, only->segments) {
            double best = DEAD;
            EACH(l, leaves)
                if (only->allows[j * leaves + l]) best = larger(best, tree.value[l]);
            FROM(c, only->start[j], only->start[j + 1]) {
                if (IS_DEAD(best)) n->belief[c] = DEAD;
                else n->own_value[c] += best;
            }
        }
    s->memory = memory;
    return 1;
}

/* The node without what has been ruled out. Returns whether any point is left. */
static int narrow(Search *s, Node *n) {
    Node from = *n;
    int *place = NEW(int, from.first[s->model->variables] + 1);
    *n = with_cells_of(s, &from, place);
    n->tree = NEW(Tree, from.trees), n->slot = NEW(Slot, from.slots);
    double least_score = larger(s->threshold[s->way] - from.bound, DEAD / 2);
    EACH(t, from.trees)
        if (!add_tree(s, n, from.tree + t, from.slot + from.tree[t].first_slot, place, least_score)) return 0;
    n->bound = INFINITY;
    spend(s, 20 * from.first[s->model->variables] + 30 * s->model->variables);
    return 1;
}

typedef struct {
    int node, first, middle, last; /* the leaves on its left and on its right */
} Split;

typedef struct {
    Search *search;
    const Node *node;
    const int *place;
    const int32_t *pair;
    double *paid, *value;
    Split *split;
    int leaves, splits;
} Walk;

/* Collects the leaves that may be within the budget, and the splits above them. */
static void collect(Walk *w, int node, double left_over) {
    const Model *m = w->search->model;
    int v = m->variable[node], side = 0;
    w->search->work += 30;
    if (v == LEAF) {
        w->value[w->leaves++] = leaf_margin(m, node, w->pair);
        return;
    }
    double extra[2] = {INFINITY, INFINITY}, paid = w->paid[v];
    for (int k = m->first_turn[node], first = w->node->first[v]; k <= m->first_turn[node + 1];
         k++, side ^= 1) {
        int last = k < m->first_turn[node + 1] ? w->place[m->turns[k]] : w->node->first[v + 1];
        extra[side] = smaller(extra[side], extra_cost(w->node, v, first, last)), first = last;
    }
    int ends[3] = {w->leaves};
    EACH(is_right, 2) {
        w->paid[v] = larger(paid, extra[is_right]);
        if (w->paid[v] - paid <= left_over)
            collect(w, child(m, node, is_right), left_over - (w->paid[v] - paid));
        ends[is_right + 1] = w->leaves;
    }
    w->paid[v] = paid;
    if (larger(extra[0], extra[1]) < INFINITY)
        w->split[w->splits++] = (Split){node, ends[0], ends[1], ends[2]};
}

static int by_size(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

/* Reads the trees again, for the node's pair of classes and its cells. Returns whether any point is left. */
static int read_trees(Search *s, Node *n) {
    const Model *m = s->model;
    Node from = *n;
    int cells = m->first_cell[m->variables], *place = NEW(int, cells + 1), count = 0;
    *n = with_cells_of(s, &from, place);
    int live = n->first[m->variables], *variable_of = NEW(int, live), *slot_of = NEW(int, m->variables);
    EACH(c, cells + 1) place[c] = count, count += count < live && n->cell[count] == c;
    EACH(v, m->variables)
        FROM(c, n->first[v], n->first[v + 1]) variable_of[c] = v, n->own_value[c] = 0;
    Walk w = {s, n, place, pair_of(s, s->way, n->pair), ZEROS(double, m->variables)};
    w.value = NEW(double, m->most_leaves), w.split = NEW(Split, m->most_leaves);
    n->constant = m->base[w.pair[0]] - m->base[w.pair[1]], n->bound = INFINITY;
    n->tree = NEW(Tree, m->trees), n->slot = NEW(Slot, m->most_slots);
    int *cuts = NEW(int, m->most_turns), *same = NEW(int, live + 1);
    EACH(c, live + 1) same[c] = c;
    EACH(t, m->trees) {
        w.leaves = w.splits = count = 0;
        collect(&w, m->roots[t], room(s, n));
        EACH(k, w.splits) {
            int node = w.split[k].node, v = m->variable[node];
            FROM(turn, m->first_turn[node], m->first_turn[node + 1]) {
                int cut = place[m->turns[turn]];
                if (n->first[v] < cut && cut < n->first[v + 1]) cuts[count++] = cut;
            }
        }
        qsort(cuts, count, sizeof *cuts, by_size);
        Tree tree = {w.leaves, 0, 0, w.value, ZEROS(double, w.leaves)};
        Slot *slots = NEW(Slot, count < m->variables ? count : m->variables);
        for (int k = 0, end = 0; k < count; k = end) {
            int v = variable_of[cuts[k]];
            while (end < count && variable_of[cuts[end]] == v) end++;
            Slot slot = {v, 1, w.leaves, -1, NEW(int, end - k + 2)};
            slot.start[0] = n->first[v];
            FROM(j, k, end)
                if (j == k || cuts[j] > cuts[j - 1]) slot.start[slot.segments++] = cuts[j];
            slot.start[slot.segments] = n->first[v + 1];
            slot.allows =
                memset(NEW(uint8_t, (size_t)slot.segments *w.leaves), 1, (size_t)slot.segments * w.leaves);
            slots[slot_of[v] = tree.slots++] = slot;
        }
        EACH(k, w.splits) {
            Split split = w.split[k];
            Slot *slot = slots + slot_of[m->variable[split.node]];
            EACH(j, slot->segments) {
                int is_right = goes_right(m, split.node, n->cell[slot->start[j]]);
                int first = is_right ? split.first : split.middle,
                    last = is_right ? split.middle : split.last;
                memset(slot->allows + j * w.leaves + first, 0, last - first);
            }
            s->work += 100 + 10 * slot->segments;
        }
        if (!w.leaves || !add_tree(s, n, &tree, slots, same, DEAD)) return 0;
        spend(s, 100);
    }
    spend(s, 4 * cells);
    return 1;
}

/* One step of the descent. The trees give up what they paid this variable, and share out its beliefs. */
static int update(Search *s, Node *n, int v) {
    int first = n->first[v], last = n->first[v + 1], count = 0;
    double *belief = n->belief, *sum = n->earnings, top = DEAD, running = 0, following = sum[last];
    FROM(c, first, last + 1) sum[c] = 0;
    for (int k = n->first_slot[v]; k >= 0; k = n->slot[k].next, count++) {
        const Slot *slot = n->slot + k;
        int leaves = slot->leaves;
        double *score = slot->score;
        EACH(l, leaves) score[l] += slot->pay[l];
        EACH(j, slot->segments) {
            const uint8_t *allows = slot->allows + j * leaves;
            double best = DEAD;
            EACH(l, leaves) best = larger(best, score[l] + PENALTY[allows[l]]);
            if (IS_DEAD(slot->best[j] = best))
                FROM(c, slot->start[j], slot->start[j + 1]) belief[c] = DEAD;
            else sum[slot->start[j]] += best, sum[slot->start[j + 1]] -= best;
        }
    }
    FROM(c, first, last) {
        running += sum[c], sum[c] = 0;
        if (!IS_DEAD(belief[c]))
            top = larger(top, belief[c] = running + n->own_value[c] - n->multiplier * n->cost[c]);
    }
    if (IS_DEAD(top)) return 0;
    if (n->bound < INFINITY) n->bound += top - n->best_earnings[v];
    n->best_earnings[v] = top;
    double least = s->threshold[s->way] - n->bound, share = SHARE / larger(count, 1);
    if (least >= 0) return 0;
    double *before = s->scratch[0], *after = s->scratch[1];
    FROM(c, first, last) {
        belief[c] = IS_DEAD(belief[c]) || belief[c] - top <= least ? DEAD : belief[c] - top;
        before[c - first] = c > first ? larger(before[c - first - 1], belief[c]) : belief[c];
    }
    for (int c = last - 1; c >= first; c--)
        after[c - first] = c < last - 1 ? larger(after[c - first + 1], belief[c]) : belief[c];
    for (int k = n->first_slot[v]; k >= 0; k = n->slot[k].next) {
        const Slot *slot = n->slot + k;
        int leaves = slot->leaves;
        double *pay = slot->pay, *score = slot->score;
        EACH(l, leaves) pay[l] = -DEAD;
        EACH(j, slot->segments) {
            int from = slot->start[j], to = slot->start[j + 1];
            double best = from == first ? before[to - 1 - first] : to == last ? after[from - first] : DEAD;
            if (from > first && to < last)
                FROM(c, from, to) best = larger(best, belief[c]);
            if (IS_DEAD(best)) continue;
            double payment = slot->best[j] - share * best;
            const uint8_t *allows = slot->allows + j * leaves;
            EACH(l, leaves) pay[l] = smaller(pay[l], payment - PENALTY[allows[l]]);
            sum[from] += payment, sum[to] -= payment;
        }
        EACH(l, leaves) score[l] -= pay[l], pay[l] = IS_DEAD(-pay[l]) ? 0 : pay[l];
    }
    running = 0;
    FROM(c, first, last) running += sum[c], sum[c] = running + n->own_value[c];
    sum[last] = following;
    return 1;
}

typedef struct {
    double multiplier, bound, slope; /* the slope is what the variables' choices leave of the budget */
} Tangent;

static Tangent tangent_at(Search *s, Node *n, double multiplier) {
    double budget = n->least_cost + room(s, n);
    Tangent t = {multiplier, n->constant + multiplier * budget, budget};
    EACH(v, s->model->variables) {
        double best = DEAD, cost = 0;
        FROM(c, n->first[v], n->first[v + 1]) {
            double earned = n->earnings[c] - multiplier * n->cost[c];
            if (earned > best && !IS_DEAD(n->belief[c])) best = earned, cost = n->cost[c];
        }
        t.bound += n->best_earnings[v] = best, t.slope -= cost;
    }
    s->work += 3 * n->first[s->model->variables] + 6 * s->model->variables;
    return t;
}

/* Updates each variable, and then the multiplier. Returns whether the bound still allows a success. */
static int sweep(Search *s, Node *n, int is_backwards) {
    int variables = s->model->variables;
    EACH(k, variables)
        if (!update(s, n, is_backwards ? variables - 1 - k : k)) return 0;
    spend(s, n->size + 16 * n->first[variables] + 20 * variables);
    Tangent a = tangent_at(s, n, n->multiplier), b = a;
    double excess = a.bound - s->threshold[s->way];
    if (excess <= 0) return 0;
    int has_room = room(s, n) > 1e-9 * s->budget;
    if (has_room && !n->multiplier) b = tangent_at(s, n, excess / room(s, n) * 0.7);
    else if (has_room) {
        /* The bound is convex and piecewise linear: bracket its minimum, then go where two tangents meet. */
        for (int k = 0; k < 6 && a.slope * b.slope > 0; k++)
            a = b, b = tangent_at(s, n, larger(a.multiplier * (a.slope < 0 ? 1.3 : 1 / 1.3), 1e-30));
        for (int k = 0; k < 3 && a.slope * b.slope < 0; k++) {
            double rise = b.bound - a.bound + a.slope * a.multiplier - b.slope * b.multiplier;
            Tangent c = tangent_at(s, n, larger(rise / (a.slope - b.slope), 1e-30));
            if (c.slope * b.slope <= 0) a = b;
            b = c;
        }
    }
    n->multiplier = b.multiplier, n->bound = b.bound;
    return n->bound > s->threshold[s->way];
}
