// What the process has learnt of one server. It feeds the control laws with measurements.
#pragma once

#include "caller.h"
#include "remote_level.h"

#include <atomic>
#include <mutex>

namespace gds::remote {

inline double seconds_between(Clock::time_point earlier, Clock::time_point later) {
  return std::chrono::duration<double>(later - earlier).count();
}

// Any thread may use it.
struct Server : Immovable {
  // The loops and the scheduler keep these.
  std::atomic<std::uint64_t> moved_bytes = 0;
  std::atomic<std::size_t> in_flight = 0, turn = 0;
  std::atomic<int> moving = 0;           // attempts that are amid a body
  std::atomic<int> late = 0;             // attempts that wait for a second
  std::atomic<bool> is_limiting = false; // The level kept a request waiting, when last asked.

  std::size_t level();
  // Call it often while requests are in flight.
  void sample(Clock::time_point now);
  void push_back();

  void count_request();
  void count_wait(Clock::time_point sent, double seconds);
  void count_body(std::uint64_t nbytes, double seconds);
  bool is_late(Clock::time_point sent, std::uint64_t nbytes, double seconds, double silent_seconds);
  bool spend_hedge();

private:
  struct Sums {
    double seconds = 0, in_flight = 0, moving = 0;
    bool was_limiting = true;
  };

  std::mutex mutex_;
  Level level_;
  Hedging hedging_;
  Sums sums_; // of this period, weighted by time
  Clock::time_point sampled_, pushed_back_, used_;
};

} // namespace gds::remote
