// Decides when each request starts, and on which loop. Each process has one.
#pragma once

#include "remote_job.h"
#include "remote_server.h"

#include <list>

namespace gds::remote {

class Scheduler : Immovable {
public:
  // For a new job: takes note of the machine's limits, and sees to it that there is a loop.
  void prepare(std::size_t cores);

  // For the loops.
  void take_back(Request &request, Report report) noexcept;
  void sample(const std::vector<std::shared_ptr<Server>> &servers);

  // Hold the lock for these. Whoever holds it never waits for the GIL.
  std::mutex mutex;
  Route route_to(std::shared_ptr<const Target> target);
  // The job may have requests that are ready.
  void offer(Job &job);
  void withdraw(Job &job) { jobs_.remove(&job); }
  void stop_counting(Request &request);

private:
  void dispatch();
  bool start_one(Job &job);
  bool has_room(const Job &job, Server &server) const;
  Loop &choose_loop();
  void add_loop();

  std::list<Job *> jobs_; // those with ready requests, which take turns
  std::unordered_map<std::string, std::shared_ptr<Server>> servers_;
  std::vector<Loop *> loops_;
  std::size_t most_loops_ = 1, most_in_flight_ = 1, in_flight_ = 0;
};

Scheduler &scheduler();

} // namespace gds::remote
