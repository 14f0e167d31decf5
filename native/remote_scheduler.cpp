#include "remote_scheduler.h"

#include "process.h"
#include "remote_loop.h"
#include "remote_quiet.h"

#include <sys/resource.h>

namespace gds::remote {
namespace {

// TLS takes a core for each GB/s, so 100 Gb/s needs a dozen.
constexpr std::size_t kMostLoops = 16;
// A loop's connections are its own, so light work stays on few loops, where it finds them again.
constexpr std::size_t kFullLoad = 16;
constexpr std::size_t kMostServers = 1024;

const PerProcess<Scheduler> schedulers;

std::size_t weight(const Request &request) { return request.is_long ? kFullLoad : 1; }

// Idle connections may take as many descriptors again, and half are left to the program.
std::size_t most_connections() {
  constexpr rlim_t kMost = Level::kMost * 5 / 4;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 4, 2, kMost);
}

} // namespace

Scheduler &scheduler() { return *schedulers.operator->(); }

void Scheduler::prepare(std::size_t cores) {
  watch_forks_and_exit();
  std::scoped_lock lock(mutex);
  most_in_flight_ = most_connections();
  most_loops_ = std::clamp<std::size_t>(std::min(cores, most_in_flight_ / 8), 1, kMostLoops);
  if (loops_.empty())
    add_loop();
}

void Scheduler::add_loop() {
  loops_.reserve(loops_.size() + 1);
  loops_.push_back(new Loop(most_in_flight_ / most_loops_));
}

Route Scheduler::route_to(std::shared_ptr<const Target> target) {
  if (servers_.size() > kMostServers)
    std::erase_if(servers_, [](const auto &entry) { return entry.second.use_count() == 1; });
  auto &server = servers_[target->network->server];
  if (!server)
    server = std::make_shared<Server>();
  return {std::move(target), server};
}

void Scheduler::offer(Job &job) {
  if (!job.ready_.empty() && std::ranges::find(jobs_, &job) == jobs_.end())
    jobs_.push_front(&job);
  dispatch();
}

void Scheduler::dispatch() {
  for (std::size_t refused = 0; refused < jobs_.size();) {
    Job &job = *jobs_.front();
    refused = start_one(job) ? 0 : refused + 1;
    if (job.ready_.empty())
      jobs_.pop_front();
    else
      jobs_.splice(jobs_.end(), jobs_, jobs_.begin());
  }
}

bool Scheduler::has_room(const Job &job, Server &server) const {
  // Held requests count, or a server that refuses all would be sent the whole queue at once.
  std::size_t its_own = job.in_flight_ + job.held_;
  if (in_flight_ >= most_in_flight_ || (job.most_in_flight_ && its_own >= job.most_in_flight_))
    return false;
  // A short read does not wait for a long one to end, so each job may have one request.
  if (!its_own)
    return true;
  server.is_limiting = server.in_flight + job.held_ >= server.level();
  return !server.is_limiting && in_flight_ < most_in_flight_ - most_in_flight_ / 8;
}

bool Scheduler::start_one(Job &job) {
  Request &request = *job.ready_.front();
  if (!has_room(job, *request.route->server))
    return false;
  job.ready_.pop_front();
  request.taken = *request.route;
  if (Clock::now() > request.taken.target->expires) {
    Report report;
    report.ended = true, report.fault = Fault::expired;
    request.held = true, job.held_++;
    job.post(request, std::move(report));
    return true;
  }
  request.loop = &choose_loop();
  request.loop->load += weight(request);
  request.counted = true;
  job.in_flight_++, in_flight_++, request.taken.server->in_flight++;
  request.loop->carry(request);
  return true;
}

Loop &Scheduler::choose_loop() {
  for (Loop *loop : loops_)
    if (loop->load < kFullLoad)
      return *loop;
  try {
    if (loops_.size() < most_loops_)
      add_loop();
  } catch (const Failure &) { // Those that there are will do.
    most_loops_ = loops_.size();
  }
  return **std::ranges::min_element(loops_, {}, &Loop::load);
}

void Scheduler::stop_counting(Request &request) {
  if (std::exchange(request.counted, false)) {
    in_flight_--, request.taken.server->in_flight--;
    request.loop->load -= weight(request);
    dispatch();
  }
}

void Scheduler::take_back(Request &request, Report report) noexcept {
  std::unique_lock lock(mutex);
  Job &job = *request.job;
  bool failed = report.fault != Fault::none;
  job.in_flight_--, job.held_ += failed;
  if (request.failure) {
    job.failure_ = request.failure, job.has_news_ = true;
    job.ready_.clear();
    withdraw(job);
  }
  stop_counting(request);
  request.loop = nullptr, request.held = failed, report.ended = true;
  if (failed || (request.reports_success && !request.failure))
    job.post(request, std::move(report));
  if (!failed)
    job.requests_.erase(std::uint64_t{request.number});
  if (job.failure_ || job.running() <= job.awaited_running_) {
    auto changed = job.changed_;
    lock.unlock(); // Or the waiter would wake only to sleep again, for the lock.
    changed->notify_all();
  }
}

void Scheduler::sample(const std::vector<std::shared_ptr<Server>> &servers) {
  std::scoped_lock lock(mutex);
  for (const auto &server : servers)
    server->sample(Clock::now());
  dispatch(); // A level may have risen.
}

} // namespace gds::remote
