// Sets of up to 64 positions, as the bits of a word.
#include "common.cuh"

template <int M> using Bits = Choose<(M > 32), u64, u32>;

__device__ __forceinline__ int count_bits(u32 bits) { return __popc(bits); }
__device__ __forceinline__ int count_bits(u64 bits) { return __popcll(bits); }
// The position of the lowest set bit, or 0 if there is none.
__device__ __forceinline__ int lowest_bit(u32 bits) { return max(__ffs(bits) - 1, 0); }
__device__ __forceinline__ int lowest_bit(u64 bits) { return max(__ffsll(bits) - 1, 0); }
