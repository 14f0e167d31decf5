#include "streams.h"

#include <algorithm>
#include <thread>
#include <unistd.h>

namespace gds {

using namespace std::chrono_literals;

Context exchange_context(Context context) {
  Context previous = nullptr;
  require(driver().get_context(&previous));
  if (previous != context)
    require(driver().set_context(context));
  return previous;
}

Mark::Mark(Context context, Stream stream) : context_(context), process_(getpid()) {
  Current meant(context);
  require(driver().context_of(stream, &context_)); // The stream may be another GPU's.
  Current its_own(context_);
  require(driver().new_event(&event_, Driver::kEventWithoutTiming));
  if (int code = driver().record(event_, stream)) {
    driver().destroy_event(event_);
    require(code);
  }
}

Mark::~Mark() {
  if (process_ == getpid())
    driver().destroy_event(event_);
}

bool Mark::has_passed() const {
  Current current(context_);
  return is_ready(driver().query_event(event_));
}

void Mark::wait(Caller &caller) const {
  Current current(context_);
  for (auto start = Clock::now(); !is_ready(driver().query_event(event_));) {
    caller.let_go();
    caller.check();
    // Sleeping adds a sixteenth to the wait at most.
    std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - start) / 16, 1ms));
  }
}

void wait_for_stream(Caller &caller, Context context, Stream stream) {
  Current current(context);
  if (!is_ready(driver().query_stream(stream)))
    Mark(context, stream).wait(caller);
}

void wait_for_device(Caller &caller, Context context) {
  caller.let_go();
  Current current(context);
  require(driver().await_context());
}

void wait_for_copies(Caller &caller, Event event) {
  for (auto end = Clock::now() + 1ms; !caller.has_let_go() && Clock::now() < end;) {
    if (is_ready(driver().query_event(event)))
      return;
    std::this_thread::yield();
  }
  caller.let_go();
  require(driver().await_event(event));
}

// Neighbours are not joined, as a copy must lie within one allocation.
void Copies::add(std::byte *to, std::byte *from, std::size_t nbytes) {
  to_.push_back(to), from_.push_back(from), sizes_.push_back(nbytes);
}

void Copies::submit(Stream stream) {
  constexpr std::size_t kFewestInBatch = 4;
  int code = Driver::kNotSupported;
  if (driver().copy_batch && sizes_.size() >= kFewestInBatch) {
    Driver::BatchOrder order;
    std::size_t first = 0;
    code = driver().copy_batch(to_.data(), from_.data(), sizes_.data(), sizes_.size(), &order,
                               &first, 1, stream);
  }
  if (code != Driver::kNotSupported)
    require(code);
  else
    for (std::size_t i = 0; i < sizes_.size(); i++)
      require(driver().copy(to_[i], from_[i], sizes_[i], stream));
  to_.clear(), from_.clear(), sizes_.clear();
}

} // namespace gds
