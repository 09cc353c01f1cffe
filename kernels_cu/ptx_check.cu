// Known numbers through each wrapper of ptx.cuh. A probe only hands a lane's words to a wrapper and its results
// back: ptx_check.py alone knows where they lie in a matrix.
#include "ptx.cuh"

using Words = Vector<u32, 4>;

struct Lane {
    Words operands[4], results;
};

// Each lane gets the words of the next, past a static array that must lie elsewhere.
struct DynamicShared {
    __device__ static Words run(const Words* operands) {
        __shared__ Words decoys[WARP];
        Words* slots = dynamic_shared<Words>();
        slots[threadIdx.x] = operands[0];
        __syncthreads();
        decoys[threadIdx.x] = operands[1];
        __syncthreads();
        const int next = (threadIdx.x + 1) % WARP;
        Words sums;
        for (int i = 0; i < 4; ++i) sums.at[i] = slots[next].at[i] + decoys[next].at[i];
        return sums;
    }
};

// The operands are the source, what the target held before, and whether the copy is valid.
template <int BYTES> struct CopyAsync {
    __device__ static Words run(const Words* operands) {
        __shared__ Words slots[WARP];
        slots[threadIdx.x] = operands[1];
        __syncthreads();
        copy_async<BYTES>(slots + threadIdx.x, operands, operands[2].at[0]);
        commit_copies();
        wait_copies<0>();
        return slots[threadIdx.x];
    }
};

// The first of two groups is read while the second may still be under way.
struct CopyGroups {
    __device__ static Words run(const Words* operands) {
        __shared__ Words slots[2][WARP];
        for (int group = 0; group < 2; ++group) slots[group][threadIdx.x] = operands[2];
        __syncthreads();
        for (int group = 0; group < 2; ++group) {
            copy_async<16>(slots[group] + threadIdx.x, operands + group, true);
            commit_copies();
        }
        wait_copies<1>();
        const Words first = slots[0][threadIdx.x];
        wait_copies<0>();
        const Words second = slots[1][threadIdx.x];
        return {first.at[0], first.at[1], second.at[2], second.at[3]};
    }
};

struct SelectBytes {
    __device__ static Words run(const Words* operands) {
        Words selected;
        for (int i = 0; i < 4; ++i) selected.at[i] = select_bytes(operands[0].at[i], operands[1].at[i], operands[2].at[i]);
        return selected;
    }
};

// Each lane brings the row that it names. They lie in reverse, so that every address counts.
template <bool TRANSPOSE> struct LoadMatrices {
    __device__ static Words run(const Words* operands) {
        __shared__ Words rows[WARP];
        Words* row = rows + (WARP - 1 - threadIdx.x);
        *row = operands[0];
        __syncthreads();
        Words loaded;
        load_matrices<TRANSPOSE>(loaded.at, row);
        return loaded;
    }
};

// The operands are the fragments of A, B and C.
template <class T, int DEPTH> struct Mma {
    __device__ static Words run(const Words* operands) {
        const Words a = operands[0], b = operands[1];
        auto c = bit_cast<Vector<float, 4>>(operands[2]);
        if constexpr (DEPTH == 16) mma<T>(c.at, a.at, b.at[0], b.at[1]);
        else mma<T>(c.at, a.at[0], a.at[1], b.at[0]);
        return bit_cast<Words>(c);
    }
};

// The same, and then the metadata.
template <class T, int SELECTOR> struct MmaSparse {
    __device__ static Words run(const Words* operands) {
        const Words a = operands[0], b = operands[1];
        auto c = bit_cast<Vector<float, 4>>(operands[2]);
        mma_sparse<T, SELECTOR>(c.at, a.at, b.at, operands[3].at[0]);
        return bit_cast<Words>(c);
    }
};

// Block i is one warp, which runs the i-th probe.
template <class... Probes> __global__ void __launch_bounds__(WARP) ptx_check(u32* words) {
    Lane& lane = reinterpret_cast<Lane*>(words)[blockIdx.x * WARP + threadIdx.x];
    u32 number = 0;
    ((number++ == blockIdx.x ? void(lane.results = Probes::run(lane.operands)) : void()), ...);
}
