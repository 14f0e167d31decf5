// Events: a position in a stream, and the time at which the stream got there.
#include "driver.h"

#include <chrono>
#include <map>
#include <memory>

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  CUcontext context;
  bool timed, sleeps;
  Mark mark;
  std::shared_ptr<Clock::time_point> time; // the stream may outlive the event
};

auto &events = *new std::map<CUevent, Event>;

CUresult find_event(CUevent handle, Event &event) {
  Lock lock(mutex);
  auto found = events.find(handle);
  REQUIRE(found != events.end(), CUDA_ERROR_INVALID_HANDLE);
  event = found->second;
  return CUDA_SUCCESS;
}

} // namespace

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
  static uintptr_t last; // handles are never reused, so a destroyed one stays invalid
  ENTER_WITH_CONTEXT();
  Lock lock(mutex);
  *handle = reinterpret_cast<CUevent>(SIM_BASE_ADDRESS / 2 + (last += 8));
  events[*handle] = {current_context(), !(flags & CU_EVENT_DISABLE_TIMING),
                     bool(flags & CU_EVENT_BLOCKING_SYNC)};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  ENTER();
  Lock lock(mutex);
  return events.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  ENTER();
  Event event;
  TRY(find_event(handle, event));
  TRY(resolve(stream));
  REQUIRE(context_of(stream) == event.context, CUDA_ERROR_INVALID_HANDLE);
  TRY(outside_capture(stream)); // A graph here holds no events.
  if (event.timed) {
    event.time = std::make_shared<Clock::time_point>();
    event.mark = mark_end(stream, [time = event.time] { *time = Clock::now(); });
  } else {
    event.mark = mark_end(stream);
  }
  Lock lock(mutex);
  events[handle] = event;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) {
  ENTER();
  Event event;
  TRY(find_event(handle, event));
  TRY(unsafe_call());
  return query(event.mark);
}

CUresult cuEventSynchronize(CUevent handle) {
  ENTER();
  Event event;
  TRY(find_event(handle, event));
  TRY(unsafe_call());
  spinning_waits += !event.sleeps && !reached(event.mark);
  return synchronize(event.mark);
}

// Unlike recording, waiting works across contexts.
CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
  ENTER();
  Event event;
  TRY(find_event(handle, event));
  TRY(resolve(stream));
  enqueue_wait(stream, event.mark);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent second) {
  ENTER();
  Event start, end;
  TRY(find_event(first, start));
  TRY(find_event(second, end));
  REQUIRE(start.time && end.time && start.context == end.context, CUDA_ERROR_INVALID_HANDLE);
  REQUIRE(reached(start.mark) && reached(end.mark), CUDA_ERROR_NOT_READY);
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return CUDA_SUCCESS;
}
