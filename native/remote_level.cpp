#include "remote_level.h"

#include <algorithm>

namespace gds::remote {
namespace {

// A bucket gives each connection forty times as much.
constexpr double kCrawlingBytesPerSecond = 2e6;
constexpr double kNoise = 0.1;
constexpr int kRestPeriods = 8;

constexpr std::size_t kRequestsForAHedge = 10, kMostSavedHedges = 16;
constexpr double kUsualWaits = 3;
// Where the usual wait is shorter, a busy core looks like a stall.
constexpr double kFarSeconds = 0.02, kNearPatienceSeconds = 1;

} // namespace

void Level::observe(const Period &period) {
  // A full link still moves bytes. If none come, the bodies have stalled.
  crowded_ = period.in_body > period.in_flight / 2 && period.bytes_per_second > 0 &&
             period.bytes_per_second < kCrawlingBytesPerSecond * period.in_body;
  if (period.in_flight > double(value_) * (1 + kNoise)) // Those of a higher level have yet to end.
    return;
  if (before_) {
    if (!period.was_limiting)
      return;
    double needed = rate_before_ * (value_ > before_ ? 1 + kNoise : 1 - kNoise);
    if (period.bytes_per_second < needed)
      value_ = before_, resting_ = kRestPeriods;
    before_ = 0;
  }
  if (resting_)
    resting_--;
  else if (crowded_ && period.in_flight > kLeast)
    try_out(period.in_flight / 2, period);
  else if (!crowded_ && period.was_limiting)
    try_out(double(value_) * 1.5, period);
}

void Level::try_out(double value, const Period &period) {
  std::size_t next = std::clamp(std::size_t(value), kLeast, kMost);
  if (next != value_)
    before_ = value_, rate_before_ = period.bytes_per_second, value_ = next;
}

void Level::push_back() {
  value_ = std::max(kLeast, value_ * 2 / 3);
  before_ = 0, resting_ = 2;
}

void Usual::add(double value) {
  values_[count_++ % values_.size()] = value;
  auto sorted = values_;
  std::size_t known = std::min(count_, sorted.size());
  std::nth_element(sorted.begin(), sorted.begin() + known / 2, sorted.begin() + known);
  median_ = sorted[known / 2];
}

void Hedging::count_request() {
  credit_ = std::min(credit_ + 1, kMostSavedHedges * kRequestsForAHedge);
}

void Hedging::count_body(std::uint64_t nbytes, double seconds) {
  constexpr std::uint64_t kTellingBytes = 1 << 20;
  if (nbytes >= kTellingBytes && seconds > 0)
    rate_.add(double(nbytes) / seconds);
}

void Hedging::count_wait(double sent_at, double seconds) {
  last_was_late_ = usual_wait() > 0 && seconds > patience();
  latest_sent_at_ = std::max(latest_sent_at_, sent_at);
  wait_.add(seconds);
}

double Hedging::patience() const {
  return usual_wait() < kFarSeconds ? kNearPatienceSeconds : kUsualWaits * usual_wait();
}

bool Hedging::is_late(std::uint64_t nbytes, double seconds, double silent_seconds) const {
  double rate = rate_.value();
  bool trickles = rate > 0 && seconds > patience() + kUsualWaits * double(nbytes) / rate;
  return usual_wait() > 0 && (trickles || silent_seconds > patience());
}

bool Hedging::is_prompt_since(double sent_at) const {
  return !last_was_late_ && latest_sent_at_ >= sent_at - usual_wait() / 2;
}

bool Hedging::spend(std::size_t late) {
  if (credit_ < std::max<std::size_t>(late, 1) * kRequestsForAHedge)
    return false;
  credit_ -= kRequestsForAHedge;
  return true;
}

} // namespace gds::remote
