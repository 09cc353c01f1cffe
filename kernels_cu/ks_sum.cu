// Add up the partial sums of dw in a fixed order.
#include "common.cuh"

// total = carry + partials[0] + ... + partials[count - 1], for arrays of `size` elements; carry may be
// null, or total itself. TEAM threads share an element, for when there are many partial sums of few weights.
template <class Sum, class Total, int THREADS, int TEAM>
__global__ void __launch_bounds__(THREADS)
ks_sum(const Sum* partials, int count, i64 size, const Sum* carry, Total* total) {
    constexpr int ELEMENTS = THREADS / TEAM;
    __shared__ Sum shares[TEAM][ELEMENTS];
    const int member = threadIdx.x / ELEMENTS, element = threadIdx.x % ELEMENTS;
    const i64 index = i64(blockIdx.x) * ELEMENTS + element;

    Sum sum = 0;
    if (index < size) {
#pragma unroll 8
        for (int i = member; i < count; i += TEAM) sum += partials[i * size + index];
    }
    shares[member][element] = sum;
    __syncthreads();

    if (member == 0 && index < size) {
        for (int other = 1; other < TEAM; ++other) sum += shares[other][element];
        total[index] = Total(carry ? carry[index] + sum : sum);
    }
}
