// Sets of worker threads: the process's, and one for each GPU.
#pragma once

#include "caller.h"

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace gds {

struct Team;

// Threads that start on demand. They use this object until they end, so it is never destroyed.
class Threads : Immovable {
public:
  // Most wait for a disk. A transfer that asks for more than `most` gets them.
  static constexpr std::size_t kMost = 64;

  // They run on the `cpus`, if there are any.
  explicit Threads(std::size_t most = kMost, std::vector<int> cpus = {},
                   const char *name = "gds-core");

  // Runs `work` on up to `workers` threads, of which the caller is one, and returns once all have
  // left it. A helper may come late or never, so each worker draws its tasks until none is left.
  // The first failure makes the others' `check` throw, and is thrown here.
  void parallel_for(Caller &caller, std::size_t workers, const std::function<void(Caller &)> &work);
  // Has them end once they are idle.
  void close();

private:
  void lend(Team &team, std::size_t helpers);
  void dismiss(Team &team, Caller &caller);
  bool start();
  void serve();

  std::size_t most_;
  std::vector<int> cpus_;
  const char *name_;
  std::mutex mutex_;
  std::condition_variable requested_;
  std::deque<Team *> requests_;
  std::size_t count_ = 0, busy_ = 0;
  bool closed_ = false;
};

// A detached thread that takes no signals, as those are for Python's. False if there can be none.
bool start_thread(void *(*run)(void *), void *argument);

// `parallel_for` on the process's threads.
void parallel_for(Caller &caller, std::size_t workers, const std::function<void(Caller &)> &work);

} // namespace gds
