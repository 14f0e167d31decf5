#include "team.h"

#include "failure.h"
#include "process.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <sched.h>

namespace gds {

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

namespace {

class Worker final : public Caller {
public:
  Worker(Team &team, Caller *leader) : team_(team), leader_(leader) {}

  void run() {
    team_.attempt([&] { team_.work(*this); });
  }
  void release_gil() override {}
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

const PerProcess<Threads> threads;

// It is advice: the set may have changed since, or a sandbox may refuse.
void stay_on(const std::vector<int> &cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus)
    CPU_SET(cpu, &set);
  if (!cpus.empty())
    sched_setaffinity(0, sizeof set, &set);
}

} // namespace

Threads::Threads(std::size_t most, std::vector<int> cpus, const char *name)
    : most_(most), cpus_(std::move(cpus)), name_(name) {}

void Threads::parallel_for(Caller &caller, std::size_t workers,
                           const std::function<void(Caller &)> &work) {
  if (workers <= 1)
    return work(caller);
  caller.release_gil();
  Team team{work};
  team.attempt([&] { lend(team, workers - 1); });
  Worker(team, &caller).run();
  dismiss(team, caller);
  if (team.failure)
    std::rethrow_exception(team.failure);
}

void Threads::close() {
  std::scoped_lock lock(mutex_);
  closed_ = true;
  requested_.notify_all();
}

void Threads::lend(Team &team, std::size_t helpers) {
  std::unique_lock lock(mutex_);
  requests_.insert(requests_.end(), helpers, &team);
  auto wanted = std::min(busy_ + requests_.size(), std::max(helpers, most_));
  while (count_ < wanted && start())
    count_++;
  lock.unlock();
  while (helpers--)
    requested_.notify_one();
}

void Threads::dismiss(Team &team, Caller &caller) {
  std::unique_lock lock(mutex_);
  std::erase(requests_, &team);
  while (!team.left.wait_for(lock, kNap, [&] { return !team.helpers; })) {
    lock.unlock();
    team.attempt([&] { caller.check(); });
    lock.lock();
  }
}

bool start_thread(void *(*run)(void *), void *argument) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  bool started = pthread_create(&thread, nullptr, run, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (started)
    pthread_detach(thread);
  return started;
}

// At the limit of processes the caller does the work.
bool Threads::start() {
  auto serve = [](void *self) -> void * {
    static_cast<Threads *>(self)->serve();
    return nullptr;
  };
  return start_thread(serve, this);
}

void Threads::serve() {
  stay_on(cpus_);
  pthread_setname_np(pthread_self(), name_);
  std::unique_lock lock(mutex_);
  for (;;) {
    requested_.wait(lock, [&] { return !requests_.empty() || closed_; });
    if (requests_.empty())
      return;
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

void parallel_for(Caller &caller, std::size_t workers, const std::function<void(Caller &)> &work) {
  threads->parallel_for(caller, workers, work);
}

} // namespace gds
