// The control laws: how many requests a server gets at once, and when one is late. They have no
// clock, no lock and no socket.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace gds::remote {

// What a server's requests did in a stretch of time.
struct Period {
  double bytes_per_second;
  double in_flight;  // on average
  double in_body;    // those of them that were past their wait, on average
  bool was_limiting; // Requests were kept waiting all the time.
};

// It tries another level, keeps it if that paid, and otherwise goes back and rests.
class Level {
public:
  // At 80 MB/s for each, the first fills a link of 100 Gb/s. More than the most is no faster.
  static constexpr std::size_t kFirst = 192, kMost = 256, kLeast = 4;

  std::size_t value() const { return value_; }
  // The connections crawl: most likely they share a full link.
  bool is_crowded() const { return crowded_; }

  void observe(const Period &period);
  // The server, or this machine, says that there are too many.
  void push_back();

private:
  void try_out(double value, const Period &period);

  std::size_t value_ = kFirst;
  std::size_t before_ = 0; // the level before the one on trial, if one is
  double rate_before_ = 0;
  int resting_ = 0; // periods
  bool crowded_ = false;
};

// The median of the last few values, or 0.
class Usual {
public:
  void add(double value);
  double value() const { return median_; }

private:
  std::array<double, 31> values_{};
  std::size_t count_ = 0;
  double median_ = 0;
};

// Says when a request should get a second one, and keeps those to a tenth of all.
class Hedging {
public:
  void count_request();
  // Times are in seconds, by any one clock.
  void count_wait(double sent_at, double seconds);
  void count_body(std::uint64_t nbytes, double seconds);

  double usual_wait() const { return wait_.value(); }
  // For a request that has had so many bytes in so many seconds, and none in the last few.
  bool is_late(std::uint64_t nbytes, double seconds, double silent_seconds) const;
  // Whether the server has answered in time what was sent as late as that. If not it is slow for
  // all, and more requests would make it slower.
  bool is_prompt_since(double sent_at) const;
  // Whether one more may be sent, which is then counted. If there are more `late` ones than could
  // get a second, they are no tail, and none does.
  bool spend(std::size_t late);

private:
  double patience() const;

  Usual wait_, rate_;
  double latest_sent_at_ = 0; // of those that were answered
  bool last_was_late_ = false;
  std::size_t credit_ = 0; // in requests
};

} // namespace gds::remote
