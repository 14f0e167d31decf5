#include "remote_loop.h"

#include "remote_quiet.h"
#include "remote_scheduler.h"
#include "team.h"

#include <cstring>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <thread>

namespace gds::remote {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kMostAttempts = 3;
// A new TLS connection takes a millisecond, and a cancellation should not wait for hundreds.
constexpr std::size_t kAdoptedAtOnce = 8;
// Servers close idle connections after some 20 s, and ours would keep their descriptors.
constexpr milliseconds kIdle{30'000}, kHoldLanes{1};

thread_local const Loop *this_threads_loop;

} // namespace

Loop::Loop(std::size_t most_idle_connections)
    : poller_(checked([] { return epoll_create1(EPOLL_CLOEXEC); })),
      bell_(checked([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })),
      most_idle_connections_(most_idle_connections) {
  epoll_event event{EPOLLIN, {.fd = bell_.get()}};
  checked([&] { return epoll_ctl(poller_.get(), EPOLL_CTL_ADD, bell_.get(), &event); });
  auto run = [](void *self) -> void * {
    static_cast<Loop *>(self)->run();
    return nullptr;
  };
  if (!start_thread(run, this))
    throw Failure(Cause::system, EAGAIN);
}

void Loop::carry(Request &request) {
  std::unique_lock lock(mutex_);
  arrived_.push_back(&request);
  bool is_first = arrived_.size() == 1;
  lock.unlock();
  if (is_first && this_threads_loop != this)
    eventfd_write(bell_.get(), 1);
}

void Loop::wake() {
  woken_ = true;
  eventfd_write(bell_.get(), 1);
}

int Loop::on_socket(Curl::Easy easy, int socket, int what, void *self, void *) noexcept {
  int poller = static_cast<Loop *>(self)->poller_.get();
  epoll_event event{(what & Curl::kIn ? EPOLLIN : 0U) | (what & Curl::kOut ? EPOLLOUT : 0U),
                    {.fd = socket}};
  if (what == Curl::kRemove) {
    epoll_ctl(poller, EPOLL_CTL_DEL, socket, nullptr);
    return 0;
  }
  bool failed = epoll_ctl(poller, EPOLL_CTL_ADD, socket, &event) &&
                (errno != EEXIST || epoll_ctl(poller, EPOLL_CTL_MOD, socket, &event));
  int code = errno;
  if (Attempt *attempt = Attempt::of(easy)) {
    attempt->use_socket(socket);
    if (failed) // The next sweep ends it. To tell libcurl would end the others too.
      attempt->request().failure = std::make_exception_ptr(Failure(Cause::system, code));
  }
  return 0;
}

int Loop::on_timer(Curl::Multi, long wait, void *self) noexcept {
  static_cast<Loop *>(self)->timer_ =
      wait < 0 ? std::nullopt : std::optional(Clock::now() + milliseconds(wait));
  return 0;
}

void Loop::run() {
  pthread_setname_np(pthread_self(), "gds-remote");
  this_threads_loop = this;
  std::array<epoll_event, 32> events;
  for (int patience = 0;;) {
    int count = epoll_wait(poller_.get(), events.data(), events.size(), patience);
    int refusal = count < 0 && errno != EINTR ? errno : 0;
    if (refusal)
      std::this_thread::sleep_for(kNap);
    Working working;
    if (refusal)
      for (auto &[request, attempts] : flights_)
        request->failure = std::make_exception_ptr(Failure(Cause::system, refusal));
    for (int i = 0; i < count && !woken_; i++) { // What is skipped is reported again.
      auto [what, data] = events[i];
      if (eventfd_t rung = 0; data.fd == bell_.get())
        eventfd_read(data.fd, &rung);
      else
        act(data.fd, (what & (EPOLLIN | EPOLLHUP) ? Curl::kIn : 0) |
                         (what & EPOLLOUT ? Curl::kOut : 0) |
                         (what & EPOLLERR ? Curl::kBroken : 0));
    }
    if (!count || staging_.is_in_demand())
      staging_.drain();
    if (!count && patience == kIdle.count() && flights_.empty() && multi_)
      curl().multi_cleanup(std::exchange(multi_, nullptr)), timer_.reset();
    if (woken_.exchange(false) || Clock::now() - swept_ >= kNap)
      sweep();
    adopt();
    if (timer_ && *timer_ <= Clock::now())
      timer_.reset(), act(Curl::kNoSocket, 0);
    std::scoped_lock lock(mutex_);
    patience = arrived_.empty() ? patience_milliseconds() : 0;
  }
}

int Loop::patience_milliseconds() const {
  milliseconds patience = flights_.empty() || all_paused_ ? kIdle : kNap;
  if (staging_.holds_lanes())
    patience = kHoldLanes;
  if (timer_)
    patience = std::min(patience, std::chrono::ceil<milliseconds>(*timer_ - Clock::now()));
  return std::max(0, int(patience.count()));
}

void Loop::adopt() {
  for (std::size_t adopted = 0; adopted < kAdoptedAtOnce;) {
    std::unique_lock lock(mutex_);
    if (arrived_.empty())
      return;
    Request &request = *arrived_.front();
    arrived_.pop_front();
    lock.unlock();
    if (request.job->is_cancelled()) {
      finish(request, {});
    } else {
      adopted++, all_paused_ = false;
      request.taken.server->count_request();
      attempt(request);
    }
  }
}

void Loop::attempt(Request &request) try {
  if (!multi_) {
    if (multi_ = curl().multi_init(); !multi_) { // It needs descriptors, as a connection does.
      Report report;
      report.fault = Fault::curl, report.code = Curl::kCannotConnect;
      report.words = std::strerror(errno);
      request.taken.server->push_back();
      return finish(request, std::move(report));
    }
    curl().multi_set(multi_, Curl::kMostConnections, long(most_idle_connections_));
    curl().multi_set(multi_, Curl::kSocketFunction, on_socket);
    curl().multi_set(multi_, Curl::kSocketData, this);
    curl().multi_set(multi_, Curl::kTimerFunction, on_timer);
    curl().multi_set(multi_, Curl::kTimerData, this);
  }
  Attempts &attempts = flights_[&request];
  attempts.push_back(std::make_unique<Attempt>(multi_, staging_, request, attempts));
} catch (...) {
  request.failure = std::current_exception();
  finish(request, {});
}

void Loop::act(int socket, int events) {
  int count = 0;
  if (!multi_)
    return;
  curl().act(multi_, socket, events, &count);
  while (Curl::Message *message = curl().next_message(multi_, &count))
    end(*Attempt::of(message->easy), message->result);
}

void Loop::end(Attempt &attempt, int code) {
  Request &request = attempt.request();
  if (request.failure)
    return finish(request, {});
  Attempts &attempts = flights_.at(&request);
  Report report;
  bool has_lost = attempt.has_lost(), is_over = true;
  try {
    if (!has_lost)
      report = attempt.report(code);
    if (!has_lost && attempt.is_accepted())
      is_over = request.conclude(report);
  } catch (...) {
    request.failure = std::current_exception();
    return finish(request, {});
  }
  std::erase_if(attempts,
                [&](auto &other) { return other.get() == &attempt || other->has_lost(); });
  bool succeeded = !has_lost && is_over && report.fault == Fault::none;
  if (succeeded || (attempts.empty() && is_over))
    finish(request, std::move(report));
  else if (attempts.empty()) // The server sent less than was asked for.
    this->attempt(request);
}

// Nothing touches the request's memory after this.
void Loop::finish(Request &request, Report report) {
  flights_.erase(&request);
  staging_.drain();
  scheduler().take_back(request, std::move(report));
}

void Loop::sweep() {
  auto now = swept_ = Clock::now();
  all_paused_ = true;
  std::vector<std::shared_ptr<Server>> servers;
  for (auto next = flights_.begin(); next != flights_.end();) {
    Request &request = *(next++)->first;
    if (std::ranges::find(servers, request.taken.server) == servers.end())
      servers.push_back(request.taken.server);
    watch(request, now);
  }
  if (!servers.empty())
    scheduler().sample(servers);
}

// It may end the request, but no other.
void Loop::watch(Request &request, Clock::time_point now) {
  if (request.job->is_cancelled() || request.failure)
    return finish(request, {});
  Attempts &attempts = flights_.at(&request);
  std::erase_if(attempts, [](auto &attempt) { return attempt->has_lost(); });
  Attempt &oldest = *attempts.front(), &newest = *attempts.back();
  if (oldest.is_paused() && request.has_room())
    oldest.resume(), timer_ = now;
  all_paused_ &= oldest.is_paused();
  double timeout = request.job->timeout_seconds;
  if (timeout > 0 && oldest.silent_seconds(now) > timeout && !oldest.has_unread_bytes())
    end(oldest, Curl::kTimedOut);
  else if (attempts.size() < kMostAttempts && newest.is_late(now) && request.job->allows_hedge() &&
           request.taken.server->spend_hedge())
    attempt(request);
}

} // namespace gds::remote
