#include "remote_job.h"

#include "remote_loop.h"
#include "remote_scheduler.h"

#include <utility>

namespace gds::remote {

Job::Job(std::size_t most_in_flight, double timeout_seconds)
    : timeout_seconds(timeout_seconds), most_in_flight_(most_in_flight) {}

std::uint64_t Job::add(std::vector<std::unique_ptr<Request>> requests,
                       std::shared_ptr<const Target> target) {
  std::scoped_lock lock(scheduler().mutex);
  if (cancelled_)
    throw Failure(Cause::stopped);
  auto route = std::make_shared<Route>(scheduler().route_to(std::move(target)));
  std::uint64_t first = next_number_;
  for (auto &request : requests) {
    request->number = next_number_++, request->job = this, request->route = route;
    std::uint64_t number = request->number;
    ready_.push_back((requests_[number] = std::move(request)).get());
  }
  scheduler().offer(*this);
  return first;
}

void Job::repeat(std::uint64_t number, std::shared_ptr<const Target> target) {
  std::scoped_lock lock(scheduler().mutex);
  if (cancelled_)
    throw Failure(Cause::stopped);
  Request &request = *requests_.at(number);
  if (!std::exchange(request.held, false))
    throw std::invalid_argument("the request is not held");
  held_--;
  if (target) {
    *request.route = scheduler().route_to(std::move(target));
    ready_.push_front(&request);
  } else {
    requests_.erase(number);
  }
  scheduler().offer(*this);
}

std::vector<Report> Job::wait(Caller &caller, double seconds,
                              std::optional<std::size_t> most_running) {
  auto start = Clock::now();
  std::unique_lock lock(scheduler().mutex);
  auto is_over = [&] {
    return has_news_ || cancelled_ || (most_running && running() <= *most_running);
  };
  awaited_running_ = most_running.value_or(0);
  for (double left = seconds; !is_over() && left > 0;) {
    caller.release_gil();
    auto nap = std::min<std::chrono::duration<double>>(kNap, std::chrono::duration<double>(left));
    if (changed_->wait_for(lock, nap, is_over))
      break;
    lock.unlock();
    caller.check();
    lock.lock();
    left = seconds - seconds_between(start, Clock::now());
  }
  if (failure_)
    std::rethrow_exception(failure_);
  if (cancelled_)
    throw Failure(Cause::stopped);
  if (unread_bytes_.exchange(0))
    wake_loops();
  has_news_ = false, unheard_successes_ = 0;
  return std::exchange(reports_, {});
}

void Job::close(Caller &caller) {
  std::unique_lock lock(scheduler().mutex);
  cancelled_ = true;
  ready_.clear();
  scheduler().withdraw(*this);
  if (in_flight_) {
    wake_loops();
    caller.release_gil();
    changed_->wait(lock, [&] { return !in_flight_; });
  }
  changed_->notify_all();
  auto requests = std::exchange(requests_, {});
  auto reports = std::exchange(reports_, {});
  lock.unlock(); // They may take long to free.
}

std::size_t Job::unfinished() {
  std::scoped_lock lock(scheduler().mutex);
  // Once it has failed or been closed, `wait` must be called, and throws.
  return requests_.size() + unheard_successes_ + (cancelled_ || failure_);
}

void Job::tell(const Request &request, Report report) {
  std::scoped_lock lock(scheduler().mutex);
  unread_bytes_ += report.bytes.nbytes;
  post(request, std::move(report));
}

void Job::stop_counting(Request &request) {
  std::scoped_lock lock(scheduler().mutex);
  scheduler().stop_counting(request);
}

void Job::post(const Request &request, Report report) {
  report.request = request.number, report.target = request.taken.target->number;
  bool succeeded = report.ended && report.fault == Fault::none;
  reports_.push_back(std::move(report));
  unheard_successes_ += succeeded;
  if (!succeeded) {
    has_news_ = true;
    changed_->notify_all();
  }
}

void Job::wake_loops() {
  std::vector<Loop *> woken;
  for (const auto &[number, request] : requests_)
    if (request->loop && std::ranges::find(woken, request->loop) == woken.end())
      woken.emplace_back(request->loop)->wake();
}

} // namespace gds::remote
