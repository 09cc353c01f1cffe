// Asynchronous copies that run ahead of the arithmetic.
#include "ptx.cuh"

// A ring of stages in shared memory. load(stage) starts the copies of one step after another, and runs
// STAGES - 1 steps ahead of their use.
template <int STAGES> class Pipeline {
    static_assert(STAGES >= 2);
    int unloaded, stage = 0;

    template <class Load> __device__ __forceinline__ void refill(Load& load) {
        if (unloaded-- > 0) load(stage);
        commit_copies();
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

public:
    template <class Load> __device__ __forceinline__ Pipeline(int steps, Load& load) : unloaded(steps) {
#pragma unroll 1
        for (int i = 1; i < STAGES; ++i) refill(load);
    }

    // Wait for the next step's tiles and return their stage. The previous step's stage is then free.
    template <class Load> __device__ __forceinline__ int next(Load& load) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        refill(load);
        return stage;
    }
};
