#include "streams.h"

#include <algorithm>
#include <thread>
#include <unistd.h>

namespace gds {

using namespace std::chrono_literals;

namespace {

// The shortest sleep takes about this long, so a wait polls first.
constexpr auto kPolling = 60us;
// To give up the GIL may cost 5 ms, so a caller that has it polls for longer.
constexpr auto kPollingWithGil = 1ms;

// Whether the query said yes in time.
template <class Query> bool poll(Clock::duration patience, Query query) {
  for (auto end = Clock::now() + patience; !is_ready(query()); std::this_thread::yield())
    if (Clock::now() > end)
      return false;
  return true;
}

template <class Handle>
void wait_for(Caller &caller, Handle handle, int (*query)(Handle), int (*await)(Handle)) {
  if (poll(caller.has_let_go() ? kPolling : kPollingWithGil, [&] { return query(handle); }))
    return;
  caller.release_gil();
  require(await(handle));
}

// Any wait for such a stream would spoil its graph.
void refuse_captured(Stream stream) {
  int status = 0, code = driver().is_capturing(stream, &status);
  if (status || code == Driver::kOrderedWithCapture)
    throw Failure(Cause::captured);
  require(code);
}

} // namespace

Context exchange_context(Context context) {
  Context previous = nullptr;
  require(driver().get_context(&previous));
  if (previous != context)
    require(driver().set_context(context));
  return previous;
}

int exchange_capture_mode(int mode) {
  driver().exchange_capture_mode(&mode);
  return mode;
}

Current::Current(Context context)
    : context_(context), previous_(exchange_context(context)),
      capture_mode_(exchange_capture_mode(Driver::kCaptureRelaxed)) {}

Current::~Current() {
  exchange_capture_mode(capture_mode_);
  if (previous_ != context_)
    driver().set_context(previous_);
}

Mark::Mark(Context context, Stream stream) : context_(context), process_(getpid()) {
  Current meant(context);
  refuse_captured(stream);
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
  auto query = [&] { return driver().query_event(event_); };
  if (poll(kPolling, query))
    return;
  for (auto start = Clock::now(); !is_ready(query());) {
    caller.release_gil();
    caller.check();
    // Sleeping adds a sixteenth to the wait at most.
    std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - start) / 16, 1ms));
  }
}

void wait_for_stream(Caller &caller, Context context, Stream stream) {
  Current current(context);
  refuse_captured(stream);
  if (!is_ready(driver().query_stream(stream)))
    Mark(context, stream).wait(caller);
}

void wait_for_copies(Caller &caller, Event event) {
  wait_for(caller, event, driver().query_event, driver().await_event);
}

void wait_for_copies(Caller &caller, Stream stream) {
  wait_for(caller, stream, driver().query_stream, driver().await_stream);
}

void settle(Caller &caller, Stream stream) {
  caller.release_gil();
  driver().await_stream(stream);
}

// Neighbours are not joined, as a copy must lie within one allocation.
void Copies::add(std::byte *to, std::byte *from, std::size_t nbytes) {
  to_.push_back(to), from_.push_back(from), sizes_.push_back(nbytes);
}

void Copies::submit(Stream stream) {
  std::size_t done = 0;
  while (batching_.most && done < sizes_.size() && sizes_.size() - done >= batching_.fewest) {
    std::size_t count = std::min(sizes_.size() - done, batching_.most);
    if (submit_batch(done, count, stream))
      done += count;
    else
      batching_.most = 0;
  }
  for (; done < sizes_.size(); done++)
    require(driver().copy(to_[done], from_[done], sizes_[done], stream));
  to_.clear(), from_.clear(), sizes_.clear();
}

// False if this driver cannot, as with a newer library over an older kernel module.
bool Copies::submit_batch(std::size_t first, std::size_t count, Stream stream) {
  Driver::BatchAttributes attributes;
  std::size_t from_copy = 0;
  int code = driver().copy_batch(&to_[first], &from_[first], &sizes_[first], count, &attributes,
                                 &from_copy, 1, stream);
  if (code == Driver::kNotSupported || code == Driver::kNeedsNewerDriver)
    return false;
  require(code);
  return true;
}

} // namespace gds
