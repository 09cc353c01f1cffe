// Operations in which the lanes of a warp pass registers to each other.
#include <cmath>

#include "scheduler.h"

namespace machine {
namespace {

int lane() { return thread_index().x % 32; }

unsigned half_of(unsigned word, int which) { return word >> 16 * which & 0xffff; }

// In double precision, where no 16-bit value is subnormal: tensor cores flush nothing.
double decode(unsigned bits, bool bfloat16) {
    const int mantissa_bits = bfloat16 ? 7 : 10, bias = bfloat16 ? 127 : 15;
    const int exponent = (bits & 0x7fff) >> mantissa_bits, mantissa = bits & ((1 << mantissa_bits) - 1);
    double value = std::ldexp(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
    if (exponent == 0) value = std::ldexp(mantissa, 1 - bias - mantissa_bits);
    if (exponent == 2 * bias + 1) value = mantissa ? NAN : INFINITY;
    return bits >> 15 ? -value : value;
}

struct Values {
    double at[2][1 << 16];
    Values() {
        for (unsigned bits = 0; bits < 1 << 16; ++bits) {
            for (int bfloat16 = 0; bfloat16 < 2; ++bfloat16) at[bfloat16][bits] = decode(bits, bfloat16);
        }
    }
} const values;

}  // namespace

unsigned long long shuffle(unsigned long long value, int source_lane, int line) {
    const Deposit& source = exchange({{unsigned(value), unsigned(value >> 32)}}, line)[source_lane];
    return source.at[0] | static_cast<unsigned long long>(source.at[1]) << 32;
}

unsigned ballot(bool predicate, int line) {
    const Deposit* lanes = exchange({{predicate}}, line);
    unsigned bits = 0;
    for (int i = 0; i < 32; ++i) bits |= lanes[i].at[0] << i;
    return bits;
}

Words load_matrices(Words row, bool transpose, int line) {
    const Deposit* rows = exchange({{row.at[0], row.at[1], row.at[2], row.at[3]}}, line);
    const int group = lane() / 4, pair = lane() % 4;
    Words result;
    for (int m = 0; m < 4; ++m) {
        const Deposit* matrix = rows + 8 * m;
        const auto in_column = [&](int r) { return half_of(matrix[r].at[group / 2], group % 2); };
        result.at[m] = transpose ? in_column(2 * pair) | in_column(2 * pair + 1) << 16 : matrix[group].at[pair];
    }
    return result;
}

Floats mma(Floats c, Words a, unsigned b0, unsigned b1, bool bfloat16, int line) {
    const Deposit* lanes = exchange({{a.at[0], a.at[1], a.at[2], a.at[3], b0, b1}}, line);
    const double* value = values.at[bfloat16];
    for (int i = 0; i < 4; ++i) {
        const int row = lane() / 4 + 8 * (i / 2), column = lane() % 4 * 2 + i % 2;
        double sum = c.at[i];
#pragma GCC unroll 16
        for (int k = 0; k < 16; ++k) {
            const unsigned a_pair = lanes[row % 8 * 4 + k % 8 / 2].at[row / 8 + 2 * (k / 8)];
            const unsigned b_pair = lanes[column * 4 + k % 8 / 2].at[4 + k / 8];
            sum += value[half_of(a_pair, k % 2)] * value[half_of(b_pair, k % 2)];
        }
        c.at[i] = sum;
    }
    return c;
}

Floats mma_sparse(Floats c, Words a, Words b, unsigned metadata, int selector, bool bfloat16, int line) {
    const Deposit* lanes =
        exchange({{a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3], metadata}}, line);
    const double* value = values.at[bfloat16];
    for (int i = 0; i < 4; ++i) {
        const int row = lane() / 4 + 8 * (i / 2), column = lane() % 4 * 2 + i % 2;
        const Deposit* quad = lanes + row % 8 * 4;
        double sum = c.at[i];
        for (int group = 0; group < 8; ++group) {
            const unsigned nibble = half_of(quad[2 * selector + group / 4].at[8], row / 8) >> group % 4 * 4;
            const unsigned positions[] = {nibble & 3, nibble >> 2 & 3};
            if (positions[0] >= positions[1]) fail("undefined metadata: a group's positions do not ascend");
            const unsigned a_pair = quad[group % 4].at[row / 8 + 2 * (group / 4)];
            for (int which = 0; which < 2; ++which) {
                const int k = 4 * group + positions[which];
                const unsigned b_pair = lanes[column * 4 + k % 8 / 2].at[4 + k / 8];
                sum += value[half_of(a_pair, which)] * value[half_of(b_pair, k % 2)];
            }
        }
        c.at[i] = sum;
    }
    return c;
}

}  // namespace machine
