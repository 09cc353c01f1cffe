// TSENOR: Dykstra's projections, then greedy rounding and local search.
//
// The product T = S·Q of the paper's two matrices is always kernel[i][j]·u[i]·v[j], and S = min(T, 1), so only
// the scalings u and v change. A member holds its row and its column of the kernel in registers.
#include "greedy.cu"

// nmsparse/_core/scores.py derives these.
constexpr float PLAIN_TAU = 50.0f;
constexpr int ABSORB_EVERY = 4;
constexpr float EXPONENT_LIMIT = 80.0f;

constexpr float LOG2_E = 1.44269504f;

template <int M> struct Dykstra {
    const ThreadGroup<M>& group;
    Square<float, M> scores;
    Lines<float, M>& lines;
    float slope;
    float f = 0, g = 0;  // the exponents taken out of the member's row and column
    float u = 1, v = 1;
    float row[M], column[M];

    // The exponents tau·log2(e)·scores - f - g of the member's row or column, rounded alike in both.
    template <bool ROW> __device__ __forceinline__ void exponents(float (&line)[M]) {
        float crossing[M];
        group.exchange(crossing, ROW ? g : f, lines);
        group.template get_line<ROW>(line, scores);
#pragma unroll
        for (int k = 0; k < M; ++k) line[k] = fmaf(line[k], slope, ROW ? -f : -crossing[k]) - (ROW ? crossing[k] : g);
    }

    template <bool ROW> __device__ __forceinline__ void exponentiate(float (&line)[M]) {
        exponents<ROW>(line);
#pragma unroll
        for (int k = 0; k < M; ++k) line[k] = exp2f(fminf(fmaxf(line[k], -EXPONENT_LIMIT), EXPONENT_LIMIT));
    }

    // Scale rows, then columns, each after taking out its maximum: these factors alone can be huge.
    __device__ __forceinline__ void first_iteration(int n) {
        exponents<true>(row);
        f = largest(row);
        exponentiate<true>(row);
        float total = 0;
#pragma unroll
        for (int j = 0; j < M; ++j) total += row[j];
        u = __fdividef(n, total);

        exponents<false>(column);
        g = largest(column);
        exponentiate<true>(row);
        exponentiate<false>(column);
        float scalings[M];
        group.exchange(scalings, u, lines);
        total = 0;
#pragma unroll
        for (int i = 0; i < M; ++i) total += column[i] * scalings[i];
        v = __fdividef(n, total);
    }

    // Move the exponents of u and v into the kernel.
    __device__ __forceinline__ void absorb() {
        const auto split = [](float& scaling, float& exponent) {
            exponent -= (__float_as_int(scaling) >> 23) - 127;
            scaling = __int_as_float((__float_as_int(scaling) & 0x7fffff) | 0x3f800000);
        };
        split(u, f);
        split(v, g);
        exponentiate<true>(row);
        exponentiate<false>(column);
    }

    // Cap S at 1, scale its rows to sum to n, and then its columns.
    __device__ __forceinline__ void iterate(int n) {
        float scalings[M], caps[M], total = 0;
        const float cap = __fdividef(1, u);
        group.exchange(scalings, v, lines);
#pragma unroll
        for (int j = 0; j < M; ++j) total += fminf(row[j] * scalings[j], cap);
        u = __fdividef(n, total);

        group.exchange(caps, cap, lines);
        group.exchange(scalings, u, lines);
        total = 0;
#pragma unroll
        for (int i = 0; i < M; ++i) total += fminf(column[i] * v, caps[i]) * scalings[i];
        v *= __fdividef(n, total);
    }
};

// The member's column of T, the plan before its last capping.
template <int N, int M>
__device__ __forceinline__ void dykstra(float (&plan)[M], const ThreadGroup<M>& group, Square<float, M> scores, float tau, int iterations) {
    __shared__ Lines<float, M> lines;
    Dykstra<M> state{group, scores, lines, tau * LOG2_E};
    state.first_iteration(N);
#pragma unroll 1
    for (int iteration = 1; iteration < iterations; ++iteration) {
        if (tau > PLAIN_TAU && iteration % ABSORB_EVERY == 0) state.absorb();
        state.iterate(N);
    }
    group.exchange(plan, state.u, lines);
#pragma unroll
    for (int i = 0; i < M; ++i) plan[i] *= state.column[i] * state.v;
}

// Out is bool for the mask, or float for the plan.
template <class T, int N, int M, class Out>
__global__ void __launch_bounds__(THREADS<M>, MIN_BLOCKS<M>) tsenor(const T* __restrict__ w, Matrices shape, Out* __restrict__ out, u64* first_bad, float tau, int iterations) {
    const ThreadGroup<M> group;
    const Patch block = locate<M, M>(shape, group.block_number());
    const Square<float, M> scores = load_score_square(w, shape, block, group, first_bad);
    float plan[M];
    dykstra<N>(plan, group, scores, tau, iterations);
    if constexpr (is_same<Out, bool>) store_mask<M>(out, shape, block, group.member, round_and_search<N>(group, plan, scores));
    else store_column<M>(out, shape, block, group.member, [&](int i) { return fminf(plan[i], 1); });
}
