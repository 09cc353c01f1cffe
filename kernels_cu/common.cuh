// Types and small helpers for every kernel.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// NVRTC has no <cstdint>.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 FULL_WARP = 0xffffffffu;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choose = typename Choice<FIRST, A, B>::Type;

// The type in which sums of T are kept.
template <class T> using Accumulator = Choose<is_same<T, double>, double, float>;

// N elements that move together, 16 bytes at a time; N is a power of two.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector { T at[N]; };

template <class To, class From> __device__ __forceinline__ To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    union Both {  // NVRTC turns a memcpy into single bytes
        From from;
        To to;
    };
    return Both{from}.to;
}

template <class Int> __device__ constexpr Int ceil_div(Int count, int size) {
    return (count + size - 1) / size;
}

__device__ __forceinline__ int at_most(i64 count, int most) { return count < most ? int(count) : most; }
