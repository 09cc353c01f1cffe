// Everything that only a GPU compiler understands. The host twin is tests/emulator/ptx_twin.h, and each
// wrapper has a probe in ptx_check.cu.
#include "common.cuh"

#ifndef NMSPARSE_PTX_CUH
#define NMSPARSE_PTX_CUH

// The block's dynamic shared memory.
template <class T> __device__ __forceinline__ T* dynamic_shared() {
    extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
    return reinterpret_cast<T*>(dynamic_shared_bytes);
}

__device__ __forceinline__ u32 shared_address(const void* pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Start a copy of BYTES bytes from global to shared memory. Unless `valid`, it writes zeros and reads nothing.
// L2 fetches the whole line, whose rest the next step or a neighbouring block wants.
template <int BYTES> __device__ __forceinline__ void copy_async(void* to, const void* from, bool valid) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    const u32 target = shared_address(to), ignore = !valid;
    const u64 source = __cvta_generic_to_global(from);
    if constexpr (BYTES == 16) {
        // Only this size can bypass L1.
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                     :: "r"(target), "l"(source), "r"(ignore) : "memory");
    } else {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], %3, p; }"
                     :: "r"(target), "l"(source), "r"(ignore), "n"(BYTES) : "memory");
    }
}

// Close this thread's current group of copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all of this thread's groups but the newest PENDING.
template <int PENDING> __device__ __forceinline__ void wait_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// __byte_perm, without the instruction that clears bit 3 of the selector's four nibbles: those must be clear.
__device__ __forceinline__ u32 select_bytes(u32 low, u32 high, u32 selector) {
    u32 selected;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(selected) : "r"(low), "r"(high), "r"(selector));
    return selected;
}

// Load four 8x8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m; lane 4r + p receives
// elements 2p and 2p + 1 of row r of each matrix, or of column r if TRANSPOSE.
template <bool TRANSPOSE> __device__ __forceinline__ void load_matrices(u32 (&m)[4], const void* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
    }
}

// c += a b on tensor cores, for a 16x16 a and a 16x8 b. Lane 4g + p holds, in pairs from column 2p:
// a at (row g, g + 8) x (column 2p, 2p + 8), rows first; b transposed, at row g; c at rows g and g + 8.
template <class T> __device__ __forceinline__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (is_same<T, __half>) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    } else {
        static_assert(is_same<T, __nv_bfloat16>);
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
}

// The same for a depth of 8: the first half of each operand.
template <class T> __device__ __forceinline__ void mma(float (&c)[4], u32 a0, u32 a1, u32 b) {
    if constexpr (is_same<T, __half>) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                     " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b));
    } else {
        static_assert(is_same<T, __nv_bfloat16>);
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
                     " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b));
    }
}

// The qualifier came with CUDA 12.5. Without it the instruction takes the same metadata, and unordered ones too.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define ORDERED_METADATA "::ordered_metadata"
#else
#define ORDERED_METADATA ""
#endif

// c += a b on sparse tensor cores, for a 16x32 a with two entries in each group of four columns, and a 32x8 b.
// Lane 4g + p holds a's entries at (row g, g + 8) x (group p, p + 4), rows first; b transposed, at row g, in pairs
// from columns 2p, 2p + 8, 2p + 16 and 2p + 24; and c as above. Lane 4g + 2 SELECTOR + h gives the metadata of
// groups 4h to 4h + 3, of row g and then of row g + 8: for each a nibble with its two positions, which must ascend.
template <class T, int SELECTOR>
__device__ __forceinline__ void mma_sparse(float (&c)[4], const u32 (&a)[4], const u32 (&b)[4], u32 metadata) {
    static_assert(SELECTOR == 0 || SELECTOR == 1);
    if constexpr (is_same<T, __half>) {
        asm volatile("mma.sp" ORDERED_METADATA ".sync.aligned.m16n8k32.row.col.f32.f16.f16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
                       "r"(metadata), "n"(SELECTOR));
    } else {
        static_assert(is_same<T, __nv_bfloat16>);
        asm volatile("mma.sp" ORDERED_METADATA ".sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
                       "r"(metadata), "n"(SELECTOR));
    }
}

#endif
