/* Adds a matrix in compressed sparse rows, times dense columns, to other dense columns. */

#include <stdint.h>

#define LANES 8
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
    const int32_t *starts, *places;
    const float *values;
} Matrix;

/* `width` is a constant once this is inlined, so that the sums stay in registers. */
static inline __attribute__((always_inline)) void add_block(Matrix matrix, long row, const float *in, float *out,
                                                            long columns, const int width) {
    vector sums[8];
#pragma GCC unroll 8
    for (int part = 0; part < width; part++) sums[part] = ((const vector *)out)[part];
    for (int32_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; entry++) {
        const vector *source = (const vector *)(in + matrix.places[entry] * columns);
#pragma GCC unroll 8
        for (int part = 0; part < width; part++) sums[part] += matrix.values[entry] * source[part];
    }
#pragma GCC unroll 8
    for (int part = 0; part < width; part++) ((vector *)out)[part] = sums[part];
}

/* `columns` is a multiple of LANES. */
void add_product(const int32_t *starts, const int32_t *places, const float *values, const float *in, float *out,
                 long rows, long columns, long threads) {
    Matrix matrix = {starts, places, values};
#pragma omp parallel for schedule(dynamic, 32) num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *own = out + row * columns;
        long column = 0;
#define BLOCKS(width)                                                                                        \
    for (; column + (width)*LANES <= columns; column += (width)*LANES)                                       \
        add_block(matrix, row, in + column, own + column, columns, width);
        BLOCKS(8) BLOCKS(6) BLOCKS(4) BLOCKS(3) BLOCKS(2) BLOCKS(1)
    }
}
