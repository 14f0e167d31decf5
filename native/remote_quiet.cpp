#include "remote_quiet.h"

#include <cstdlib>
#include <ctime>
#include <pthread.h>

namespace gds::remote {
namespace {

pthread_rwlock_t work_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
thread_local bool has_halted_loops;

// A loop may be waiting for a slot whose holder waits for our GIL, so this does not wait for ever.
void halt_loops() {
  timespec end{};
  clock_gettime(CLOCK_REALTIME, &end);
  end.tv_sec++;
  has_halted_loops = !pthread_rwlock_timedwrlock(&work_lock, &end);
}

void continue_loops() {
  if (has_halted_loops)
    pthread_rwlock_unlock(&work_lock);
}

void forget_loops() { work_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP; }

} // namespace

Working::Working() { pthread_rwlock_rdlock(&work_lock); }

Working::~Working() { pthread_rwlock_unlock(&work_lock); }

void watch_forks_and_exit() {
  [[maybe_unused]] static const int watching =
      pthread_atfork(halt_loops, continue_loops, forget_loops) + std::atexit(halt_loops);
}

} // namespace gds::remote
