// The thread on whose behalf some work runs.
#pragma once

#include <chrono>

namespace gds {

using Clock = std::chrono::steady_clock;

// Bases of the classes that stand for a resource, or that other threads point to.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable &) = delete;
  Immovable &operator=(const Immovable &) = delete;
};

// Beside a busy Python thread it takes 5 ms to get the GIL back. So a call starts with it, keeps
// it while the work is a matter of microseconds, and otherwise gives it up once.
class Caller : Immovable {
public:
  virtual ~Caller() = default;

  // Call it before anything that may take long.
  virtual void release_gil() = 0;
  virtual bool has_let_go() const = 0;
  // Throws if the work is no longer wanted. It is cheap.
  virtual void check() = 0;
};

// Copying this much takes about as long as a thread takes to wake, so the caller keeps the GIL.
constexpr std::size_t kBriefBytes = 256 << 10;
// The longest that a wait goes without a `check`.
constexpr std::chrono::milliseconds kNap{10};

} // namespace gds
