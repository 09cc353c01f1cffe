// The host twin of kernels_cu/ptx.cuh, whose include guard it takes.
#define NMSPARSE_PTX_CUH

namespace twin {

template <int BYTES> struct alignas(BYTES) Aligned { unsigned at[BYTES / 4]; };

template <int BYTES> machine::Words read(const void* from) {
    const Aligned<BYTES> data = *static_cast<const Aligned<BYTES>*>(from);
    return {{data.at[0], data.at[1 % (BYTES / 4)], data.at[2 % (BYTES / 4)], data.at[3 % (BYTES / 4)]}};
}

template <int BYTES> void write(void* to, machine::Words words) {
    Aligned<BYTES> data;
    for (int i = 0; i < BYTES / 4; ++i) data.at[i] = words.at[i];
    *static_cast<Aligned<BYTES>*>(to) = data;
}

}  // namespace twin

template <class T> T* dynamic_shared() { return static_cast<T*>(machine::dynamic_shared()); }

// The target holds poison from now until the copy has been waited for.
template <int BYTES> void copy_async(void* to, const void* from, bool valid) {
    if (reinterpret_cast<size_t>(from) % BYTES) machine::fail("misaligned source of an asynchronous copy");
    machine::push_copy({to, valid ? twin::read<BYTES>(from) : machine::Words{}, BYTES});
    twin::write<BYTES>(to, {{~0u, ~0u, ~0u, ~0u}});
}

inline void commit_copies() { machine::commit_copies(); }

template <int PENDING> void wait_copies() {
    for (machine::Copy copy; (copy = machine::pop_copy(PENDING)).bytes;) {
        (copy.bytes == 4 ? twin::write<4> : copy.bytes == 8 ? twin::write<8> : twin::write<16>)(copy.to, copy.data);
    }
}

inline unsigned select_bytes(unsigned low, unsigned high, unsigned selector) {
    if (selector & 0x8888) machine::fail("a selector asks for a byte's sign");
    return __byte_perm(low, high, selector);
}

template <bool TRANSPOSE> void load_matrices(unsigned (&m)[4], const void* row, CALL_SITE) {
    const machine::Words result = machine::load_matrices(twin::read<16>(row), TRANSPOSE, line);
    for (int i = 0; i < 4; ++i) m[i] = result.at[i];
}

template <class T> void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, CALL_SITE) {
    const machine::Floats result = machine::mma(
        {{c[0], c[1], c[2], c[3]}}, {{a[0], a[1], a[2], a[3]}}, b0, b1, __is_same(T, __nv_bfloat16), line);
    for (int i = 0; i < 4; ++i) c[i] = result.at[i];
}

template <class T> void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned b, CALL_SITE) {
    mma<T>(c, {a0, a1, 0, 0}, b, 0, line);
}

template <class T, int SELECTOR>
void mma_sparse(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[4], unsigned metadata, CALL_SITE) {
    static_assert(SELECTOR == 0 || SELECTOR == 1);
    const machine::Floats result =
        machine::mma_sparse({{c[0], c[1], c[2], c[3]}}, {{a[0], a[1], a[2], a[3]}}, {{b[0], b[1], b[2], b[3]}},
                            metadata, SELECTOR, __is_same(T, __nv_bfloat16), line);
    for (int i = 0; i < 4; ++i) c[i] = result.at[i];
}
