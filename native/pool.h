// A bounded pool of things that are dear to make, such as pinned memory.
#pragma once

#include "caller.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

namespace gds {

// Items are made on demand and kept for good. The one that was given back last is taken first, so
// a light load touches few, and they stay in the CPU's caches. Those who wait are served in order.
template <class T> class Pool {
  struct GiveBack {
    Pool *pool = nullptr;
    void operator()(T *item) const { pool->give_back(item); }
  };
  struct Place {
    std::condition_variable turn;
    // In a check, where a signal handler may run and want an item too. Others pass it meanwhile.
    bool away = false;
  };

public:
  using Lease = std::unique_ptr<T, GiveBack>;

  // A free item; else a new one if there are fewer than `limit`; else the next one that is free.
  // Unless it is `patient`, it is none in the last case.
  template <class Make>
  Lease take(Caller &caller, std::size_t limit, Make make, bool patient = true) {
    std::unique_lock lock(mutex_);
    auto at_hand = [&] { return !free_.empty() || made_ < limit; };
    if (!line_.empty() || !at_hand()) {
      if (!patient)
        return {};
      wait_in_line(caller, lock, at_hand);
    }
    if (!free_.empty()) {
      T *item = free_.back();
      free_.pop_back();
      return Lease(item, {this});
    }
    free_.reserve(made_ + 1);
    made_++;
    lock.unlock();
    try {
      caller.release_gil();
      return Lease(make(), {this});
    } catch (...) {
      lock.lock();
      made_--;
      wake_first();
      throw;
    }
  }

  // Deletes the free items.
  void clear() {
    std::scoped_lock lock(mutex_);
    for (; !free_.empty(); free_.pop_back(), made_--)
      delete free_.back();
  }

  bool in_demand() const { return waiting_ > 0; }
  std::size_t made() const { return made_; }

  // How many are out, or waited for.
  std::size_t taken() {
    std::scoped_lock lock(mutex_);
    return made_ - free_.size() + line_.size();
  }

private:
  template <class Ready>
  void wait_in_line(Caller &caller, std::unique_lock<std::mutex> &lock, Ready at_hand) {
    auto place = line_.emplace(line_.end());
    waiting_++;
    auto leave = [&] {
      line_.erase(place);
      waiting_--;
      wake_first();
    };
    caller.release_gil();
    while (!place->turn.wait_for(lock, kNap, [&] { return &*place == first() && at_hand(); })) {
      place->away = true;
      wake_first();
      lock.unlock();
      try {
        caller.check();
      } catch (...) {
        lock.lock();
        leave();
        throw;
      }
      lock.lock();
      place->away = false;
    }
    leave();
  }

  void give_back(T *item) {
    std::scoped_lock lock(mutex_);
    free_.push_back(item);
    wake_first();
  }

  void wake_first() {
    if (Place *place = first())
      place->turn.notify_one();
  }

  Place *first() {
    auto found = std::ranges::find(line_, false, &Place::away);
    return found == line_.end() ? nullptr : &*found;
  }

  std::mutex mutex_;
  std::list<Place> line_;
  std::vector<T *> free_;
  std::atomic<std::size_t> made_ = 0, waiting_ = 0;
};

} // namespace gds
