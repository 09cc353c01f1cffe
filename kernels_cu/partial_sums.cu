// Add up the parts of a split sum in a fixed order.
#include "strided.cuh"

// Add partials[0] ... partials[count - 1], each a contiguous array like `total`, and `carried` unless it
// is null. The sum goes to `total`, rounded, or if that is null to `carry`. GROUP_SIZE threads share an element,
// for when there are many partial sums of few elements.
template <class T, int THREADS, int GROUP_SIZE, class Sum = Accumulator<T>>
__global__ void __launch_bounds__(THREADS)
add_partials(T* total, Strided view, const Sum* partials, const Sum* carried, Sum* carry, int count) {
    constexpr int ELEMENTS = THREADS / GROUP_SIZE;
    __shared__ Sum shares[GROUP_SIZE][ELEMENTS];
    const int member = threadIdx.x / ELEMENTS, element = threadIdx.x % ELEMENTS;
    const i64 size = view.rows * view.columns, index = i64(blockIdx.x) * ELEMENTS + element;

    Sum sum = 0;
    if (index < size) {
#pragma unroll 8
        for (int i = member; i < count; i += GROUP_SIZE) sum += partials[i * size + index];
    }
    if constexpr (GROUP_SIZE > 1) {
        shares[member][element] = sum;
        __syncthreads();
    }

    if (member == 0 && index < size) {
        for (int other = 1; other < GROUP_SIZE; ++other) sum += shares[other][element];
        if (carried) sum += carried[index];
        if (total) total[view.offset(index / view.columns, index % view.columns)] = T(sum);
        else carry[index] = sum;
    }
}
