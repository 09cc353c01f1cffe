// The interface between the server, which receives launches, and the scheduler, which runs them.
#pragma once
#include <cstddef>
#include <vector>

#include "machine.h"

namespace machine {

struct Span { char* start; size_t bytes; };

struct Launch {
    void (*kernel)(void** args);
    std::vector<void*> args;
    Index grid;
    unsigned threads;
    Span dynamic_shared;
    std::vector<Span> static_shared;
};

void run(const Launch& launch);

// Deposit this lane's words, wait for the whole warp, and return the deposits of all 32 lanes.
struct Deposit { unsigned at[9]; };
const Deposit* exchange(Deposit mine, int line);

}  // namespace machine
