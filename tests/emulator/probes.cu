// Small kernels that test the emulator itself.

enum Bug {  // in the order of BUGS in test_emulator.py
    NONE,
    NO_BARRIER_BEFORE_READ,
    NO_BARRIER_BEFORE_OVERWRITE,
    SHUFFLE_AS_BARRIER,
    GLOBAL_OVERRUN,
    STATIC_SHARED_OVERRUN,
    DYNAMIC_SHARED_OVERRUN,
    MISALIGNED_LOAD,
    INDEX_OVERFLOW,
    DIVERGENT_SHUFFLE,
    DIVERGENT_BARRIER,
    WRITE_TO_INPUT,
    WRITE_BETWEEN_ELEMENTS,
    BLOCKS_COLLIDE,
    UNWRITTEN_STATIC_SHARED,
    UNWRITTEN_DYNAMIC_SHARED,
    COPY_NOT_AWAITED,
    OUTPUT_NOT_WRITTEN,
};

// Each block reverses N values, by way of both kinds of shared memory.
template <int N> __global__ void reverse(const float* x, float* y, int y_stride, int bug) {
    __shared__ float tile[N];
    float* staged = dynamic_shared<float>();
    const int t = threadIdx.x, i = blockIdx.x * N + t;

    if (bug != UNWRITTEN_DYNAMIC_SHARED) copy_async<4>(staged + t, x + i + (bug == GLOBAL_OVERRUN), true);
    commit_copies();
    if (bug != COPY_NOT_AWAITED) wait_copies<0>();
    float* slot = tile + t + (bug == STATIC_SHARED_OVERRUN);
    if (bug != UNWRITTEN_STATIC_SHARED) *slot = staged[t + (bug == DYNAMIC_SHARED_OVERRUN)];
    if (bug != NO_BARRIER_BEFORE_READ) __syncthreads();
    float value = tile[N - 1 - t];
    if (bug != NO_BARRIER_BEFORE_OVERWRITE) __syncthreads();

    // Swap with the neighbouring lane, and back.
    tile[t] = value;
    if (bug == SHUFFLE_AS_BARRIER) __any_sync(FULL_WARP, true);
    else __syncwarp();
    value = __shfl_xor_sync(FULL_WARP, tile[t ^ 1], 1);

    if (bug == MISALIGNED_LOAD) value = reinterpret_cast<const float4*>(x + 1)->x;
    if (bug == INDEX_OVERFLOW) value = i * (y_stride << 28);
    if (bug == DIVERGENT_SHUFFLE && t % 2) value = __shfl_sync(FULL_WARP, value, 1);
    if (bug == DIVERGENT_BARRIER && t < WARP) __syncthreads();
    if (bug == DIVERGENT_BARRIER && t >= WARP) __syncthreads();
    if (bug == WRITE_TO_INPUT) const_cast<float*>(x)[i] = -1;
    if (bug == WRITE_BETWEEN_ELEMENTS && i == 0) y[1] = value;
    if (bug != OUTPUT_NOT_WRITTEN) y[(bug == BLOCKS_COLLIDE ? t : i) * y_stride] = value;
}

struct Scaling { float factor; i64 stride; };

__global__ void scale(const float* x, float* y, Scaling scaling) {
    y[threadIdx.x] = scaling.factor * x[threadIdx.x * scaling.stride];
}

__global__ void collectives(u32* out, u32* total) {
    const u32 t = threadIdx.x;
    const u32 results[] = {
        __shfl_sync(FULL_WARP, t, 11, 8),
        __shfl_up_sync(FULL_WARP, t, 2, 8),
        __shfl_down_sync(FULL_WARP, t, 3, 16),
        u32(__shfl_xor_sync(FULL_WARP, u64(t) << 32, 5) >> 32),
        __ballot_sync(FULL_WARP, t < 40),
        u32(__all_sync(FULL_WARP, t < 40)),
        u32(__syncthreads_count(t < 40)),
        u32(__syncthreads_or(t == 40)),
        u32(__syncthreads_and(t != 40)),
    };
    for (int i = 0; i < 9; ++i) out[i * blockDim.x + t] = results[i];
    atomicAdd(total, t);
}

template <class T, int DEPTH> __global__ void multiply(float* c, const T* a, const T* b) {
    float(&sums)[4] = reinterpret_cast<float(*)[4]>(c)[threadIdx.x];
    const auto& from_a = reinterpret_cast<const u32(*)[DEPTH / 4]>(a)[threadIdx.x];
    const auto& from_b = reinterpret_cast<const u32(*)[DEPTH / 8]>(b)[threadIdx.x];
    if constexpr (DEPTH == 16) mma<T>(sums, from_a, from_b[0], from_b[1]);
    else mma<T>(sums, from_a[0], from_a[1], from_b[0]);
}

template <bool TRANSPOSE> __global__ void load(u16* rows) {
    __shared__ uint4 tile[WARP];
    tile[threadIdx.x] = reinterpret_cast<uint4*>(rows)[threadIdx.x];
    __syncwarp();
    load_matrices<TRANSPOSE>(reinterpret_cast<u32(*)[4]>(rows)[threadIdx.x], tile + threadIdx.x);
}

// The same b for both halves of a 32 x 32 a, whose metadata share a register.
template <class T> __global__ void multiply_sparse(float* c, const T* a, const T* b, const u32* metadata) {
    const auto sums = reinterpret_cast<float(*)[4]>(c) + threadIdx.x;
    const auto from_a = reinterpret_cast<const u32(*)[4]>(a) + threadIdx.x;
    const auto& from_b = reinterpret_cast<const u32(*)[4]>(b)[threadIdx.x];
    mma_sparse<T, 0>(sums[0], from_a[0], from_b, metadata[threadIdx.x]);
    mma_sparse<T, 1>(sums[WARP], from_a[WARP], from_b, metadata[threadIdx.x]);
}
