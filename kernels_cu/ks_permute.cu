// Move each channel of an activation into a run of its own, as cuBLAS wants it, or back.
#include "strided.cuh"

constexpr int PERMUTE_THREADS = 256;

// Rows of `from` are (groups, width, d) and those of `to` (groups, d, width) if SEPARATE, and else the reverse.
// A thread turns a vector's worth of columns of CHANNELS channels in registers: all d, or a vector's worth.
// Word is the unsigned type of an entry.
template <class Word, int CHANNELS, bool SEPARATE>
__global__ void __launch_bounds__(PERMUTE_THREADS)
ks_permute(const Word* __restrict__ from, Strided from_view, Word* __restrict__ to, Strided to_view, i64 width, i64 d) {
    constexpr int V = 16 / sizeof(Word);
    const u64 number = u64(blockIdx.x) * PERMUTE_THREADS + threadIdx.x, in_row = from_view.columns / (CHANNELS * V);
    const i64 row = number / in_row, place = number - row * in_row;
    if (row >= from_view.rows) return;
    const i64 channel = place % (d / CHANNELS) * CHANNELS, run = place / (d / CHANNELS) * V;
    const i64 column = run % width, group_start = (run - column) * d;
    const auto offset = [=](bool separate, int i) {
        return group_start + (separate ? (channel + i) * width + column : column * d + channel + i * (CHANNELS == V ? d : V));
    };

    Vector<Word, V> given[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
        const uint4 bits = *reinterpret_cast<const uint4*>(from + row * from_view.row_stride + offset(!SEPARATE, i));
        given[i] = bit_cast<Vector<Word, V>>(bits);
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
        Vector<Word, V> turned;
#pragma unroll
        for (int k = 0; k < V; ++k) {
            const int cell = SEPARATE ? k * CHANNELS + i : (i * V + k) % CHANNELS * V + (i * V + k) / CHANNELS;
            turned.at[k] = given[cell / V].at[cell % V];
        }
        // The compiler would split a plain store into words.
        __stwb(reinterpret_cast<uint4*>(to + row * to_view.row_stride + offset(SEPARATE, i)), bit_cast<uint4>(turned));
    }
}
