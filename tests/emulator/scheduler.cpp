// Runs each CUDA thread of a block as a fiber, and switches fibers where threads wait for each other.
// A warp runs as far ahead as barriers allow, which exposes a tile that is overwritten too early.
#include "scheduler.h"

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace machine {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_COPIES = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

// The two builds run in opposite orders, and the caller compares their results.
#ifdef DETECT_RACES
constexpr bool REVERSED = true;
void* create_tsan_fiber() { return __tsan_create_fiber(0); }
void* current_tsan_fiber() { return __tsan_get_current_fiber(); }
void switch_tsan_fiber(void* fiber) { __tsan_switch_to_fiber(fiber, __tsan_switch_to_fiber_no_sync); }
void release(void* event) { __tsan_release(event); }
void acquire(void* event) { __tsan_acquire(event); }
#else
constexpr bool REVERSED = false;
void* create_tsan_fiber() { return nullptr; }
void* current_tsan_fiber() { return nullptr; }
void switch_tsan_fiber(void*) {}
void release(void*) {}
void acquire(void*) {}
#endif

enum class State { READY, AT_WARP, AT_BLOCK, EXITED };

struct Context {
    void* registers[5];
    void* tsan_fiber;
};

struct Thread {
    Context context;
    bool started;
    State state;
    int line;
    // Consecutive meetings use alternate events and tables: a thread may reach the next meeting
    // before another has left this one.
    unsigned block_syncs, warp_syncs, exchanges;
    Copy copies[MAX_COPIES];
    int copy_groups[MAX_COPIES];
    unsigned first_copy, end_copy;
    int committed_groups;
};

struct Warp {
    Deposit deposits[2][WARP];
    long events[2];
};

char* const stacks = static_cast<char*>(
    mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / WARP];
Context scheduler;
const Launch* launch;
Index block;
unsigned current;
long block_start, block_end, block_events[2];
int arriving_votes, votes;

unsigned ordered(unsigned i, unsigned count) { return REVERSED ? count - 1 - i : i; }

// The built-in jumps make no system call and are not intercepted by the sanitizers.
[[gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void switch_context(Context& from, Context& to, const ucontext_t* first_entry = nullptr) {
    if (__builtin_setjmp(from.registers)) return;
    switch_tsan_fiber(to.tsan_fiber);
    if (first_entry) setcontext(first_entry);
    jump(to);
}

void wait(State state, int line) {
    Thread& thread = threads[current];
    thread.state = state;
    thread.line = line;
    switch_context(thread.context, scheduler);
}

void thread_main() {
    for (;;) {
        acquire(&block_start);
        launch->kernel(const_cast<void**>(launch->args.data()));
        release(&block_end);
        wait(State::EXITED, 0);
    }
}

void resume(unsigned index) {
    Thread& thread = threads[current = index];
    if (thread.started) return switch_context(scheduler, thread.context);
    static ucontext_t entry;
    getcontext(&entry);
    entry.uc_stack.ss_size = STACK_BYTES;
    entry.uc_stack.ss_sp = stacks + index * STACK_BYTES;
    makecontext(&entry, thread_main, 0);
    thread.started = true;
    thread.context.tsan_fiber = create_tsan_fiber();
    switch_context(scheduler, thread.context, &entry);
}

// Runs a warp until each of its lanes is at a block barrier or has exited.
void run_warp(unsigned warp) {
    Thread* lanes = threads + warp * WARP;
    for (;;) {
        for (unsigned i = 0; i < WARP; ++i) {
            const unsigned lane = ordered(i, WARP);
            if (lanes[lane].state == State::READY) resume(warp * WARP + lane);
        }
        unsigned waiting = 0, together = 0;
        for (unsigned lane = 0; lane < WARP; ++lane) {
            waiting += lanes[lane].state == State::AT_WARP;
            together += lanes[lane].state == State::AT_WARP && lanes[lane].line == lanes[0].line;
        }
        if (waiting == 0) return;
        if (together != WARP) fail("divergent warp: not all 32 lanes reached the same warp operation");
        for (unsigned lane = 0; lane < WARP; ++lane) lanes[lane].state = State::READY;
    }
}

// Lets the threads at a barrier go on, and returns whether there were any.
bool open_barrier() {
    int line = 0;
    for (current = 0; current < launch->threads; ++current) {
        Thread& thread = threads[current];
        if (thread.state == State::EXITED) continue;
        if (line != 0 && thread.line != line) fail("divergent block: threads wait at different barriers");
        line = thread.line;
        thread.state = State::READY;
    }
    votes = arriving_votes;
    arriving_votes = 0;
    return line != 0;
}

void run_block() {
    memset(launch->dynamic_shared.start, 0xff, launch->dynamic_shared.bytes);
    for (Span span : launch->static_shared) memset(span.start, 0xff, span.bytes);
    for (unsigned i = 0; i < launch->threads; ++i) {
        Thread& thread = threads[i];
        thread.state = State::READY;
        thread.block_syncs = thread.warp_syncs = thread.exchanges = 0;
        thread.first_copy = thread.end_copy = thread.committed_groups = 0;
    }
    release(&block_start);
    const unsigned warp_count = launch->threads / WARP;
    do {
        for (unsigned i = 0; i < warp_count; ++i) run_warp(ordered(i, warp_count));
    } while (open_barrier());
    acquire(&block_end);
}

void meet(State state, long* event, int line) {
    release(event);
    wait(state, line);
    acquire(event);
}

}  // namespace

// Most of a kernel's accesses are to its thread's own stack, which stands for registers and cannot race.
// These hooks hide those from ThreadSanitizer, and pass on the others by a jump, which keeps the call site.
#ifdef DETECT_RACES
#define SKIP_OWN_STACK(HOOK)                                                            \
    static const auto real_##HOOK = reinterpret_cast<void (*)(char*)>(dlsym(RTLD_NEXT, #HOOK)); \
    extern "C" void HOOK(char* address) {                                               \
        if (size_t(address) - size_t(stacks + current * STACK_BYTES) >= STACK_BYTES) real_##HOOK(address); \
    }
#define SKIP_FOR_SIZE(BYTES) SKIP_OWN_STACK(__tsan_read##BYTES) SKIP_OWN_STACK(__tsan_write##BYTES)
SKIP_FOR_SIZE(1) SKIP_FOR_SIZE(2) SKIP_FOR_SIZE(4) SKIP_FOR_SIZE(8) SKIP_FOR_SIZE(16)
#endif

void run(const Launch& next) {
    launch = &next;
    scheduler.tsan_fiber = current_tsan_fiber();
    const Index grid = next.grid;
    for (unsigned z = 0; z < grid.z; ++z) {
        for (unsigned y = 0; y < grid.y; ++y) {
            for (unsigned x = 0; x < grid.x; ++x) {
                block = {ordered(x, grid.x), ordered(y, grid.y), ordered(z, grid.z)};
                run_block();
            }
        }
    }
}

Index thread_index() { return {current, 0, 0}; }
Index block_index() { return block; }
Index block_size() { return {launch->threads, 1, 1}; }
Index grid_size() { return launch->grid; }
void* dynamic_shared() { return launch->dynamic_shared.start; }

void fail(const char* message) {
    fprintf(stderr, "%s (block %u,%u,%u, thread %u)\n", message, block.x, block.y, block.z, current);
    _exit(1);
}

int sync_block(bool predicate, int line) {
    arriving_votes += predicate;
    meet(State::AT_BLOCK, &block_events[threads[current].block_syncs++ % 2], line);
    return votes;
}

void sync_warp(int line) {
    meet(State::AT_WARP, &warps[current / WARP].events[threads[current].warp_syncs++ % 2], line);
}

const Deposit* exchange(Deposit mine, int line) {
    Deposit* table = warps[current / WARP].deposits[threads[current].exchanges++ % 2];
    table[current % WARP] = mine;
    wait(State::AT_WARP, line);
    return table;
}

void push_copy(Copy copy) {
    Thread& thread = threads[current];
    if (thread.end_copy - thread.first_copy == MAX_COPIES) fail("too many asynchronous copies in flight");
    thread.copies[thread.end_copy % MAX_COPIES] = copy;
    thread.copy_groups[thread.end_copy++ % MAX_COPIES] = thread.committed_groups;
}

void commit_copies() { ++threads[current].committed_groups; }

Copy pop_copy(int pending) {
    Thread& thread = threads[current];
    if (thread.first_copy == thread.end_copy) return {};
    if (thread.copy_groups[thread.first_copy % MAX_COPIES] >= thread.committed_groups - pending) return {};
    return thread.copies[thread.first_copy++ % MAX_COPIES];
}

}  // namespace machine
