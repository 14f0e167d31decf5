// The requests of one transfer. They run in the background, and Python hears how they went.
#pragma once

#include "remote_request.h"

#include <condition_variable>
#include <deque>
#include <unordered_map>

namespace gds::remote {

// A request that failed is held until Python, which knows the service, says what to do with it.
// The scheduler's lock guards all that is private here.
class Job : Immovable {
public:
  // Either limit is 0 for none. The time is that without progress.
  Job(std::size_t most_in_flight, double timeout_seconds);

  // The requests share the target, also one that `repeat` gives to any of them. Returns the number
  // of the first; the others follow it.
  std::uint64_t add(std::vector<std::unique_ptr<Request>> requests,
                    std::shared_ptr<const Target> target);
  // Sends a held request again. With no target it is given up.
  void repeat(std::uint64_t number, std::shared_ptr<const Target> target);
  // Waits until there is news other than of successes, or the time is over, or else at most so many
  // requests are waiting or in flight.
  std::vector<Report> wait(Caller &caller, double seconds, std::optional<std::size_t> most_running);
  // Ends all requests. Nothing touches their memory after it.
  void close(Caller &caller);
  // Requests that have neither been given up, nor been reported as a success.
  std::size_t unfinished();

  // For a request's loop.
  bool is_cancelled() const { return cancelled_; }
  bool allows_hedge() const { return !most_in_flight_ || in_flight_ < most_in_flight_; }
  std::size_t unread_bytes() const { return unread_bytes_; }
  void tell(const Request &request, Report report);
  void stop_counting(Request &request);

  const double timeout_seconds;

private:
  friend class Scheduler;

  void post(const Request &request, Report report);
  void wake_loops();
  std::size_t running() const { return ready_.size() + in_flight_; }

  const std::size_t most_in_flight_;
  std::unordered_map<std::uint64_t, std::unique_ptr<Request>> requests_;
  std::uint64_t next_number_ = 0;
  std::deque<Request *> ready_;
  std::size_t held_ = 0, unheard_successes_ = 0;
  std::atomic<std::size_t> in_flight_ = 0, unread_bytes_ = 0;
  std::atomic<bool> cancelled_ = false;

  std::vector<Report> reports_;
  bool has_news_ = false;
  std::size_t awaited_running_ = 0;
  std::exception_ptr failure_;
  // Shared, so that a loop can notify once it has unlocked, when the job may be gone.
  const std::shared_ptr<std::condition_variable> changed_ =
      std::make_shared<std::condition_variable>();
};

} // namespace gds::remote
