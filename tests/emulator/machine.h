// What the emulated machine offers to kernels. It is built without sanitizers, so that only a kernel's
// own memory accesses are judged. `line` tells call sites apart: threads must meet at the same one.
#pragma once

namespace machine {

struct Index { unsigned x, y, z; };
Index thread_index();
Index block_index();
Index block_size();
Index grid_size();
void* dynamic_shared();

[[noreturn]] void fail(const char* message);

// Returns how many threads of the block passed a true predicate.
int sync_block(bool predicate, int line);
void sync_warp(int line);

// These pass registers between lanes and, as on a GPU, order no memory accesses.
unsigned long long shuffle(unsigned long long value, int source_lane, int line);
unsigned ballot(bool predicate, int line);

struct Words { unsigned at[4]; };
struct Floats { float at[4]; };
Words load_matrices(Words row, bool transpose, int line);
Floats mma(Floats c, Words a, unsigned b0, unsigned b1, bool bfloat16, int line);
Floats mma_sparse(Floats c, Words a, Words b, unsigned metadata, int selector, bool bfloat16, int line);

// A thread's queue of asynchronous copies.
struct Copy { void* to; Words data; int bytes; };
void push_copy(Copy copy);
void commit_copies();
// Returns the oldest copy outside the newest `pending` groups, or one of zero bytes if there is none.
Copy pop_copy(int pending);

}  // namespace machine
