// A thread with a multi handle of libcurl's, which carries many requests at once.
#pragma once

#include "descriptor.h"
#include "remote_attempt.h"

#include <deque>
#include <map>

namespace gds::remote {

// Its thread uses it for good, so it is never destroyed.
class Loop : Immovable {
public:
  // Throws if there is no thread or no descriptor for it.
  explicit Loop(std::size_t most_idle_connections);

  // Any thread may call these. The loop gives each request back to the scheduler.
  void carry(Request &request);
  // Has it look whether a job was cancelled, or a paused request has room.
  void wake();

  std::size_t load = 0; // The scheduler's lock guards it.

private:
  using Attempts = std::vector<std::unique_ptr<Attempt>>;

  static int on_socket(Curl::Easy easy, int socket, int what, void *self, void *) noexcept;
  static int on_timer(Curl::Multi, long milliseconds, void *self) noexcept;

  void run();
  int patience_milliseconds() const;
  void adopt();
  void attempt(Request &request);
  void act(int socket, int events);
  void end(Attempt &attempt, int code);
  void finish(Request &request, Report report);
  void sweep();
  void watch(Request &request, Clock::time_point now);

  Descriptor poller_, bell_;
  std::size_t most_idle_connections_;
  Curl::Multi multi_ = nullptr;
  std::optional<Clock::time_point> timer_; // libcurl's
  Clock::time_point swept_;
  bool all_paused_ = false;
  Staging staging_;
  std::map<Request *, Attempts> flights_;

  std::atomic<bool> woken_ = false;
  std::mutex mutex_;
  std::deque<Request *> arrived_;
};

} // namespace gds::remote
