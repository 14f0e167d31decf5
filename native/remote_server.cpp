#include "remote_server.h"

#include <algorithm>

namespace gds::remote {
namespace {

// A period spans several waits, so that a new level has begun to tell.
constexpr double kLeastPeriodSeconds = 0.25, kPeriodWaits = 6;
// After so long a pause, what was too many may no longer be.
constexpr double kForgetSeconds = 30;

} // namespace

std::size_t Server::level() {
  std::scoped_lock lock(mutex_);
  return level_.value();
}

void Server::sample(Clock::time_point now) {
  std::scoped_lock lock(mutex_);
  double seconds = seconds_between(sampled_, now);
  if (seconds <= 0)
    return;
  sampled_ = used_ = now;
  if (seconds > kLeastPeriodSeconds) { // It was idle meanwhile.
    sums_ = {}, moved_bytes = 0;
    return;
  }
  sums_.seconds += seconds;
  sums_.in_flight += seconds * double(in_flight);
  sums_.moving += seconds * moving;
  sums_.was_limiting &= is_limiting;
  if (sums_.seconds < std::max(kLeastPeriodSeconds, kPeriodWaits * hedging_.usual_wait()))
    return;
  level_.observe({double(moved_bytes.exchange(0)) / sums_.seconds, sums_.in_flight / sums_.seconds,
                  sums_.moving / sums_.seconds, sums_.was_limiting});
  sums_ = {};
}

void Server::push_back() {
  std::scoped_lock lock(mutex_);
  // Those that were sent together are refused together, which is one signal.
  if (auto now = Clock::now(); seconds_between(pushed_back_, now) > hedging_.usual_wait() + 0.05) {
    pushed_back_ = now;
    level_.push_back();
  }
}

void Server::count_request() {
  std::scoped_lock lock(mutex_);
  auto now = Clock::now();
  if (seconds_between(used_, now) > kForgetSeconds)
    level_ = {};
  used_ = now;
  hedging_.count_request();
}

void Server::count_wait(Clock::time_point sent, double seconds) {
  std::scoped_lock lock(mutex_);
  hedging_.count_wait(seconds_between({}, sent), seconds);
}

void Server::count_body(std::uint64_t nbytes, double seconds) {
  std::scoped_lock lock(mutex_);
  hedging_.count_body(nbytes, seconds);
}

bool Server::is_late(Clock::time_point sent, std::uint64_t nbytes, double seconds,
                     double silent_seconds) {
  std::scoped_lock lock(mutex_);
  // On a full link all are slow, and one more would only add to that.
  return !level_.is_crowded() && hedging_.is_late(nbytes, seconds, silent_seconds) &&
         (in_flight <= 1 || hedging_.is_prompt_since(seconds_between({}, sent)));
}

bool Server::spend_hedge() {
  std::scoped_lock lock(mutex_);
  return hedging_.spend(late);
}

} // namespace gds::remote
