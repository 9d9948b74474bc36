/* Relations and derived variables, by interval arithmetic (Moore, 1966). On a box of one point it is exact.
 */

#pragma once
#include "problem.h"

/* In the order of `Operator` in domain_spec.py. */
enum Operator {
    FEATURE,
    NUMBER,
    NEG,
    ABS,
    SQRT,
    LOG,
    EXP,
    FLOOR,
    ISNAN,
    ADD,
    SUB,
    MUL,
    DIV,
    MIN,
    MAX,
    LT,
    LE,
    EQ,
    NE,
    AND,
    OR,
    CATEGORY
};

typedef struct {
    Range *range;
    uint8_t *may_be_missing;
    uint8_t *is_possible; /* for each cell of a variable of categories: 1, or 2 if it is the only one */
} Box;

static const Range NONE = {INFINITY, -INFINITY, 1}, ANY = {-INFINITY, INFINITY, 1};

static inline Range hull(Range a, Range b) { return (Range){smaller(a.low, b.low), larger(a.high, b.high)}; }
static inline int is_empty(Range a) { return !(a.low <= a.high); }
static inline int holds_value(Range a, double value) { return a.low <= value && value <= a.high; }

static Range span(double a, double b, double c, double d) {
    if (isnan(a) || isnan(b) || isnan(c) || isnan(d)) return isnan(fmin(fmin(a, b), fmin(c, d))) ? NONE : ANY;
    return (Range){smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))};
}

static int is_at_most(double a, double b, double share) {
    return a <= b || (isfinite(a - b) && a - b <= share * larger(fabs(a), fabs(b)));
}

static Range unary(int operation, Range a) {
    if (is_empty(a) || ((operation == SQRT || operation == LOG) && a.high < 0)) return NONE;
    switch (operation) {
    case NEG: return (Range){-a.high, -a.low};
    case ABS: return (Range){larger(0, larger(a.low, -a.high)), larger(-a.low, a.high)};
    case SQRT: return (Range){sqrt(larger(a.low, 0)), sqrt(a.high)};
    case LOG: return (Range){log(larger(a.low, 0)), log(a.high)};
    case EXP: return (Range){exp(a.low), exp(a.high)};
    default: return (Range){floor(a.low), floor(a.high)};
    }
}

static Range binary(int operation, Range a, Range b, double share) {
    int are_points = a.low == a.high && b.low == b.high && !a.may_be_nan && !b.may_be_nan;
    if (is_empty(a) || is_empty(b)) return operation < LT ? NONE : (Range){0, operation == NE};
    switch (operation) {
    case ADD: return span(a.low + b.low, a.high + b.high, a.low + b.high, a.high + b.low);
    case SUB: return span(a.low - b.high, a.high - b.low, a.low - b.low, a.high - b.high);
    case MUL:
        if (!are_points && isinf(a.high - a.low + b.high - b.low)) return ANY;
        return span(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
    case DIV:
        if (b.low < b.high && holds_value(b, 0) && (signbit(b.low) || a.low <= 0)) return ANY;
        if (a.low < a.high && b.low == 0 && holds_value(a, 0)) return ANY;
        return span(a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high);
    case MIN: return (Range){smaller(a.low, b.low), smaller(a.high, b.high)};
    case MAX: return (Range){larger(a.low, b.low), larger(a.high, b.high)};
    case LT: return (Range){0, a.low < b.high};
    case LE: return (Range){0, is_at_most(a.low, b.high, share)};
    case EQ: return (Range){0, is_at_most(a.low, b.high, share) && is_at_most(b.low, a.high, share)};
    case NE: return (Range){0, !are_points || !binary(EQ, a, b, share).high};
    case AND: return (Range){0, a.high && b.high};
    default: return (Range){0, a.high || b.high};
    }
}

static Range evaluated(Search *s, int constraint, Box box) {
    const Model *m = s->model;
    int first = m->first_operator[constraint], last = m->first_operator[constraint + 1], top = -1;
    Range stack[last - first];
    spend(s, 8 * (last - first));
    FROM(k, first, last) {
        int operation = m->operators[k];
        double argument = m->arguments[k];
        if (operation == FEATURE) { /* adding 0 turns -0, which would change a quotient's sign, into 0 */
            Range range = box.range[(int)argument];
            stack[++top] = (Range){range.low + 0.0, range.high + 0.0};
        } else if (operation == NUMBER) stack[++top] = (Range){argument, argument};
        else if (operation == CATEGORY) {
            int state = box.is_possible[(int)argument];
            stack[++top] = (Range){state == 2, state > 0};
        } else if (operation == ISNAN) stack[top] = (Range){0, stack[top].may_be_nan};
        else if (operation < ADD) {
            Range a = stack[top];
            stack[top] = unary(operation, a);
            stack[top].may_be_nan |= a.may_be_nan || ((operation == SQRT || operation == LOG) && a.low < 0);
        } else {
            Range b = stack[top--], a = stack[top];
            if (operation == LE) argument = smaller(argument, s->allowance[constraint]);
            stack[top] = binary(operation, a, b, argument);
            stack[top].may_be_nan |= a.may_be_nan || b.may_be_nan;
        }
    }
    return stack[0];
}

#define EACH_INPUT(v, constraint)                                                                            \
    for (int k_##v = m->first_input[constraint], v;                                                          \
         k_##v < m->first_input[(constraint) + 1] && (v = m->inputs[k_##v], 1); k_##v++)

static int reads_a_missing_value(const Model *m, int constraint, Box box) {
    FROM(k, m->first_operator[constraint], m->first_operator[constraint + 1])
        if (m->operators[k] == FEATURE && box.may_be_missing[(int)m->arguments[k]]) return 1;
    return 0;
}

static inline int missing_cell(const Model *m, int v) { return m->first_cell[v + 1] - 1; }

/* A derived variable keeps its clean value while all that it reads does. If the data has it missing
   somewhere, it is missing wherever it has no value. Otherwise it keeps its value beside a missing one. */
static Range derived_range(Search *s, int constraint, Box box) {
    const Model *m = s->model;
    const Sample *x = s->sample;
    int v = m->defines[constraint], may_stay = 1, may_move = 0;
    Range clean = x->own[v] == missing_cell(m, v) ? NONE : (Range){x->clean[v], x->clean[v]};
    FROM(k, m->first_operator[constraint], m->first_operator[constraint + 1]) {
        int at = (int)m->arguments[k];
        if (m->operators[k] == FEATURE) {
            Range range = box.range[at];
            may_stay &=
                x->own[at] == missing_cell(m, at) ? box.may_be_missing[at] : holds_value(range, x->clean[at]);
            may_move |= range.low < range.high || (box.may_be_missing[at] && !is_empty(range));
        } else if (m->operators[k] == CATEGORY) {
            int is_own = x->cost[at] == 0;
            may_stay &= box.is_possible[at] != (is_own ? 0 : 2);
            may_move |= box.is_possible[at] == 1;
        }
    }
    if (may_stay && !may_move) return clean;
    Range found = evaluated(s, constraint, box);
    int reads_missing = reads_a_missing_value(m, constraint, box),
        may_be_nan = found.may_be_nan || reads_missing;
    if (m->rounds_derived) found = (Range){(float)found.low, (float)found.high};
    found = (Range){larger(found.low, -FLT_MAX), smaller(found.high, FLT_MAX)};
    may_stay |= reads_missing && x->cost[missing_cell(m, v)] == INFINITY;
    found = hull(is_empty(found) ? NONE : found, may_stay ? clean : NONE);
    found.may_be_nan = may_be_nan || (may_stay && clean.may_be_nan);
    return found;
}

/* Narrows the ranges of the derived variables up to this constraint, and says whether it may hold. */
static int may_hold(Search *s, int constraint, Box box) {
    const Model *m = s->model;
    for (int k = 0; k <= constraint && m->defines[k] >= 0; k++) {
        Range found = derived_range(s, k, box), *own = box.range + m->defines[k];
        box.may_be_missing[m->defines[k]] &= found.may_be_nan;
        *own = (Range){larger(own->low, found.low), smaller(own->high, found.high)};
        if (is_empty(*own) && !box.may_be_missing[m->defines[k]]) return 0;
    }
    if (m->defines[constraint] >= 0 || s->allowance[constraint] < 0) return 1;
    return reads_a_missing_value(m, constraint, box) || evaluated(s, constraint, box).high;
}

static int may_hold_with(Search *s, int constraint, Box box, int v, Range range) {
    char *memory = s->memory;
    box.range = COPY(Range, box.range, s->model->variables);
    box.may_be_missing = COPY(uint8_t, box.may_be_missing, s->model->variables);
    box.range[v] = range;
    int answer = may_hold(s, constraint, box);
    s->memory = memory;
    return answer;
}

/* A variable takes whole numbers or float32 values, and its clean value. This is the next, up or down. */
static double next_value(const Search *s, int v, double value, int direction) {
    float rounded = (float)value;
    double next = (rounded - value) * direction > 0 ? rounded : nextafterf(rounded, direction * INFINITY);
    if (s->model->is_whole[v]) {
        if (!s->model->rounds_wholes) next = nextafter(value, direction * INFINITY);
        next = direction > 0 ? ceil(next) : floor(next);
    }
    double clean = s->sample->clean[v];
    return (clean - value) * direction > 0 && (next - clean) * direction > 0 ? clean : next;
}

/* A value from `a` on, and before `b`. */
static double halfway(const Search *s, int v, double a, double b) {
    double middle = a / 2 + b / 2;
    if (!s->model->is_whole[v] || s->model->rounds_wholes) middle = (float)middle;
    if (s->model->is_whole[v]) middle = floor(middle);
    return (middle - a) * (b - middle) > 0 ? middle : a;
}

/* The first value from `from` to `to` that cannot be ruled out, by bisection. NaN if all can. */
static double first_possible(Search *s, int constraint, Box box, int v, double from, double to) {
    int direction = to > from ? 1 : -1;
    if (may_hold_with(s, constraint, box, v, (Range){from, from})) return from;
    if (!may_hold_with(s, constraint, box, v, span(from, to, from, to))) return NAN;
    EACH(halving, 200) {
        from = next_value(s, v, from, direction);
        if ((to - from) * direction <= 0) return to;
        double middle = halfway(s, v, from, to);
        if (!may_hold_with(s, constraint, box, v, span(from, middle, from, middle))) from = middle;
        else if (to = middle, may_hold_with(s, constraint, box, v, (Range){from, from})) break;
    }
    return from;
}

static Box box_at(Search *s, Point p) {
    const Model *m = s->model;
    Box box = {NEW(Range, m->variables), NEW(uint8_t, m->variables),
               NEW(uint8_t, m->first_cell[m->variables])};
    EACH(v, m->variables) {
        box.may_be_missing[v] =
            m->is_derived[v] ? s->sample->cost[missing_cell(m, v)] < INFINITY : isnan(p.value[v]);
        box.range[v] = m->is_derived[v] ? ANY : isnan(p.value[v]) ? NONE : (Range){p.value[v], p.value[v]};
        if (isnan(s->sample->low[m->first_cell[v]]))
            FROM(cell, m->first_cell[v], m->first_cell[v + 1])
                box.is_possible[cell] = 2 * (cell == p.cell[v]);
    }
    return box;
}

/* A relation is waived if the clean input breaks it. It allows for float32's rounding only if that needs it.
 */
static void set_allowances(Search *s) {
    Box box = box_at(s, point_in(s, s->sample->own));
    s->allowance = NEW(double, s->model->constraints);
    EACH(k, s->model->constraints) {
        s->allowance[k] = 1e-12;
        if (!may_hold(s, k, box)) s->allowance[k] = 1;
        if (!may_hold(s, k, box)) s->allowance[k] = -1;
    }
}

/* The cell that holds a value, or -1 if the attacker cannot reach it. */
static int cell_at(const Search *s, int v, double value) {
    FROM(cell, s->model->first_cell[v], s->model->first_cell[v + 1])
        if (s->sample->low[cell] <= value && value <= s->sample->high[cell] &&
            s->sample->cost[cell] < INFINITY)
            return cell;
    return -1;
}

/* Computes the point's derived values, and returns the first constraint that it breaks, or -1. */
static int first_broken(Search *s, Point p) {
    const Model *m = s->model;
    char *memory = s->memory;
    int broken = -1;
    Box box = m->constraints ? box_at(s, p) : (Box){0};
    for (int k = 0; k < m->constraints && broken < 0; k++) {
        int v = m->defines[k];
        if (!may_hold(s, k, box)) broken = k;
        else if (v >= 0 && box.may_be_missing[v]) p.cell[v] = missing_cell(m, v), p.value[v] = NAN;
        else if (v >= 0) {
            int cell = cell_at(s, v, p.value[v] = box.range[v].low);
            if (cell < 0) broken = k;
            else p.cell[v] = cell;
        }
    }
    s->memory = memory;
    return broken;
}

/* Mends each broken relation by the cheapest move of one variable within `ranges`. Returns whether it could.
 */
static int repair(Search *s, Point p, const Range *ranges) {
    const Model *m = s->model;
    EACH(attempt, 2 * m->constraints + 1) {
        int broken = first_broken(s, p), best = -1, best_cell = 0;
        if (broken < 0) return 1;
        char *memory = s->memory;
        Box box = box_at(s, p);
        double least = INFINITY, best_value = 0;
        EACH_INPUT(v, broken)
            EACH(is_up, isnan(p.value[v]) ? 0 : 2) {
                double end = is_up ? ranges[v].high : ranges[v].low;
                double value = end == p.value[v] ? NAN : first_possible(s, broken, box, v, p.value[v], end);
                int cell = cell_at(s, v, value);
                if (cell < 0 || value == p.value[v]) continue;
                /* Taking a move back would undo the reason for it, so that is not counted as a gain. */
                double change = fabs(price(s, v, cell, value) - price(s, v, p.cell[v], p.value[v]));
                if (cell != p.cell[v] && p.cell[v] != s->sample->own[v]) change += s->sample->cost[p.cell[v]];
                if (change < least) least = change, best = v, best_cell = cell, best_value = value;
            }
        s->memory = memory;
        if (best < 0) return 0;
        p.cell[best] = best_cell, p.value[best] = best_value;
    }
    return 0;
}
