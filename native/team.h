// The process's worker threads.
#pragma once

#include "caller.h"

#include <functional>

namespace gds {

// Runs `work` on up to `workers` threads, of which the caller is one, and returns once all have
// left it. A helper may come late or never, so each worker draws its tasks until none is left.
// The first failure makes the others' `check` throw, and is thrown here.
void together(Caller &caller, std::size_t workers, const std::function<void(Caller &)> &work);

} // namespace gds
