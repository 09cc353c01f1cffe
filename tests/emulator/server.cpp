// Reads requests from standard input and answers each with a line; see server.py for the other side.
// Arrays and arguments lie in an arena, a file that both processes map.
#include <dlfcn.h>
#include <link.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "scheduler.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

using machine::Span;

constexpr size_t RED_ZONE = 1 << 16;  // the arena leaves this much on both sides of each array

// CuPy compiles with -ftz=true.
void flush_subnormals() {
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#else
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

void set_red_zones(const std::vector<Span>& spans, bool poisoned) {
#ifndef DETECT_RACES
    const auto mark = poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region;
    for (Span span : spans) {
        mark(span.start - RED_ZONE, RED_ZONE);
        mark(span.start + span.bytes, RED_ZONE);
    }
#endif
}

size_t read_number() {
    size_t number;
    std::cin >> number;
    return number;
}

std::vector<Span> read_spans(char* base) {
    std::vector<Span> spans(read_number());
    for (Span& span : spans) span = {base + read_number(), read_number()};
    return spans;
}

void launch(void* library, int arena_file) {
    const size_t arena_bytes = read_number();
    char* arena = static_cast<char*>(mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena_file, 0));
    link_map* image;
    dlinfo(library, RTLD_DI_LINKMAP, &image);

    machine::Launch launch;
    launch.kernel = reinterpret_cast<void (*)(void**)>(dlsym(library, "call_kernel"));
    std::cin >> launch.grid.x >> launch.grid.y >> launch.grid.z >> launch.threads;
    launch.static_shared = read_spans(reinterpret_cast<char*>(image->l_addr));
    const std::vector<Span> spans = read_spans(arena);
    launch.dynamic_shared = spans.back();

    std::vector<char*> pointers(read_number());
    for (char*& pointer : pointers) {
        const bool by_value = read_number();
        pointer = arena + read_number();
        launch.args.push_back(by_value ? static_cast<void*>(pointer) : &pointer);
    }

    set_red_zones(spans, true);
    machine::run(launch);
    set_red_zones(spans, false);
    munmap(arena, arena_bytes);
}

}  // namespace

int main(int, char** argv) {
    flush_subnormals();
    for (std::string request, path; std::cin >> request >> std::ws && std::getline(std::cin, path);) {
        void* library = dlopen(path.c_str(), RTLD_NOW);
        if (!library) machine::fail(dlerror());
        if (request == "describe") {
            reinterpret_cast<void (*)()>(dlsym(library, "print_signature"))();
        } else {
            launch(library, atoi(argv[1]));
        }
        std::cout << std::endl;
    }
}
