// The CUDA keywords and built-in functions, for g++. Add a built-in here when a kernel first needs it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#undef __global__
#undef __device__
#undef __host__
#undef __shared__
#undef __constant__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
#define __host__
#define __shared__ static  // one block runs at a time
#define __constant__ const
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

#define threadIdx (machine::thread_index())
#define blockIdx (machine::block_index())
#define blockDim (machine::block_size())
#define gridDim (machine::grid_size())

#define CALL_SITE int line = __builtin_LINE()

namespace twin {

template <class To, class From> To bits(From from) { return __builtin_bit_cast(To, from); }

inline void require_full_warp(unsigned mask) {
    if (mask != 0xffffffffu) machine::fail("the emulator supports only the full warp mask");
}

// `source` is counted within the lane's segment of `width` lanes; outside it the lane keeps its own value.
template <class T> T shuffle(unsigned mask, T value, int source, int width, int line) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    require_full_warp(mask);
    if (width < 1 || width > 32 || (width & (width - 1))) machine::fail("shuffle width is no power of two");
    const int lane = threadIdx.x % 32;
    const int from = source >= 0 && source < width ? lane / width * width + source : lane;
    if constexpr (sizeof(T) == 4) {
        return bits<T>(unsigned(machine::shuffle(bits<unsigned>(value), from, line)));
    } else {
        return bits<T>(machine::shuffle(bits<unsigned long long>(value), from, line));
    }
}

template <class T, class Update> T atomic_update(T* address, Update update) {
    T old, next;
    __atomic_load(address, &old, __ATOMIC_RELAXED);
    do next = update(old);
    while (!__atomic_compare_exchange(address, &old, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

inline int saturate(float whole) {
    return whole != whole ? 0 : whole >= 0x1p31f ? 0x7fffffff : whole <= -0x1p31f ? -0x7fffffff - 1 : int(whole);
}

}  // namespace twin

// Barriers and warp operations

inline void __syncthreads(CALL_SITE) { machine::sync_block(false, line); }
inline int __syncthreads_count(int predicate, CALL_SITE) { return machine::sync_block(predicate, line); }
inline int __syncthreads_or(int predicate, CALL_SITE) { return machine::sync_block(predicate, line) > 0; }
inline int __syncthreads_and(int predicate, CALL_SITE) { return machine::sync_block(!predicate, line) == 0; }

inline void __syncwarp(unsigned mask = 0xffffffffu, CALL_SITE) {
    twin::require_full_warp(mask);
    machine::sync_warp(line);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, CALL_SITE) {
    twin::require_full_warp(mask);
    return machine::ballot(predicate, line);
}
inline int __any_sync(unsigned mask, int predicate, CALL_SITE) { return __ballot_sync(mask, predicate, line) != 0; }
inline int __all_sync(unsigned mask, int predicate, CALL_SITE) { return !__any_sync(mask, !predicate, line); }

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32, CALL_SITE) {
    return twin::shuffle(mask, value, source & (width - 1), width, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, CALL_SITE) {
    return twin::shuffle(mask, value, int(threadIdx.x % width - delta), width, line);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, CALL_SITE) {
    return twin::shuffle(mask, value, threadIdx.x % width + delta, width, line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, CALL_SITE) {
    if (flip >= width) machine::fail("a shuffle by xor leaves its segment of the warp");
    return twin::shuffle(mask, value, threadIdx.x % width ^ flip, width, line);
}

// Arithmetic

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

#define INTEGER_FUNCTIONS(T)                                                                                 \
    inline T min(T a, T b) { return a < b ? a : b; }                                                         \
    inline T max(T a, T b) { return a > b ? a : b; }                                                         \
    inline T atomicMin(T* at, T x) { return twin::atomic_update(at, [=](T old) { return min(old, x); }); }   \
    inline T atomicMax(T* at, T x) { return twin::atomic_update(at, [=](T old) { return max(old, x); }); }   \
    inline T atomicAdd(T* at, T x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }                   \
    inline T atomicAnd(T* at, T x) { return __atomic_fetch_and(at, x, __ATOMIC_RELAXED); }                   \
    inline T atomicOr(T* at, T x) { return __atomic_fetch_or(at, x, __ATOMIC_RELAXED); }
INTEGER_FUNCTIONS(int)
INTEGER_FUNCTIONS(unsigned)
INTEGER_FUNCTIONS(long long)
INTEGER_FUNCTIONS(unsigned long long)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline int __float_as_int(float x) { return twin::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return twin::bits<unsigned>(x); }
inline float __int_as_float(int x) { return twin::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return twin::bits<float>(x); }
inline long long __double_as_longlong(double x) { return twin::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return twin::bits<double>(x); }
inline int __float2int_rn(float x) { return twin::saturate(nearbyintf(x)); }
inline int __float2int_rz(float x) { return twin::saturate(truncf(x)); }

inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fdividef(float x, float y) { return x * (1.0f / y); }  // 0 for y above 2^126, as on a GPU
#define __log2f log2f  // glibc declares these names
#define __expf expf

template <class T> T __ldg(const T* address) { return *address; }
template <class T> void __stwb(T* address, T value) { *address = value; }
