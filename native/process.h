// State of which each process has its own.
#pragma once

#include <pthread.h>

namespace gds {

// A forked child gets a new one, and never touches its parent's, whose locks may be held by
// threads that are gone. None is destroyed, as threads may still use it at exit.
template <class T> class PerProcess {
public:
  PerProcess() noexcept {
    renew();
    pthread_atfork(nullptr, nullptr, renew);
  }

  T *operator->() const { return state_; }

private:
  static void renew() { state_ = new T; }

  static inline T *state_;
};

} // namespace gds
