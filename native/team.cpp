#include "team.h"

#include "failure.h"
#include "process.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>

namespace gds {
namespace {

// Most wait for a disk. A transfer that asks for more gets them.
constexpr std::size_t kMostThreads = 64;

struct Team {
  const std::function<void(Caller &)> &work;
  std::atomic<bool> stopped{false};
  std::exception_ptr failure{};
  // Under the lock of the threads.
  std::size_t helpers = 0;
  std::condition_variable left{};

  void attempt(const std::function<void()> &step) noexcept {
    try {
      step();
    } catch (...) {
      if (!stopped.exchange(true))
        failure = std::current_exception();
    }
  }
};

class Worker final : public Caller {
public:
  Worker(Team &team, Caller *leader) : team_(team), leader_(leader) {}

  void run() {
    team_.attempt([&] { team_.work(*this); });
  }
  void let_go() override {}
  bool has_let_go() const override { return true; }
  void check() override {
    if (team_.stopped)
      throw Failure(Cause::stopped);
    if (leader_)
      leader_->check();
  }

private:
  Team &team_;
  Caller *leader_;
};

class Threads {
public:
  void lend(Team &team, std::size_t helpers) {
    std::unique_lock lock(mutex_);
    requests_.insert(requests_.end(), helpers, &team);
    auto wanted = std::min(busy_ + requests_.size(), std::max(helpers, kMostThreads));
    while (count_ < wanted && start())
      count_++;
    lock.unlock();
    while (helpers--)
      requested_.notify_one();
  }

  void dismiss(Team &team, Caller &caller) {
    std::unique_lock lock(mutex_);
    std::erase(requests_, &team);
    while (!team.left.wait_for(lock, kNap, [&] { return !team.helpers; })) {
      lock.unlock();
      team.attempt([&] { caller.check(); });
      lock.lock();
    }
  }

private:
  // At the limit of processes the caller does the work. Signals are for Python's threads.
  bool start() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread{};
    auto serve = [](void *self) -> void * { static_cast<Threads *>(self)->serve(); };
    bool started = pthread_create(&thread, nullptr, serve, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started)
      pthread_detach(thread);
    return started;
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "gds-core");
    std::unique_lock lock(mutex_);
    for (;;) {
      requested_.wait(lock, [&] { return !requests_.empty(); });
      Team &team = *requests_.front();
      requests_.pop_front();
      team.helpers++, busy_++;
      lock.unlock();
      Worker(team, nullptr).run();
      lock.lock();
      busy_--;
      if (!--team.helpers)
        team.left.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable requested_;
  std::deque<Team *> requests_;
  std::size_t count_ = 0, busy_ = 0;
};

const PerProcess<Threads> threads;

} // namespace

void together(Caller &caller, std::size_t workers, const std::function<void(Caller &)> &work) {
  if (workers <= 1)
    return work(caller);
  caller.let_go();
  Team team{work};
  team.attempt([&] { threads->lend(team, workers - 1); });
  Worker(team, &caller).run();
  threads->dismiss(team, caller);
  if (team.failure)
    std::rethrow_exception(team.failure);
}

} // namespace gds
