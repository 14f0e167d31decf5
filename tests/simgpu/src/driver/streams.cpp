// Streams: each is a queue with a thread of its own.
#include "driver.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <thread>

struct CUstream_st {
  CUcontext context;
  unsigned flags;
  std::deque<std::function<void()>> queue;
  std::condition_variable changed;
  long submitted = 0, completed = 0;
  bool destroyed = false;
};

namespace {

auto &streams = *new std::set<CUstream>;

void run_stream(CUstream stream) {
  pthread_setname_np(pthread_self(), "simgpu-stream"); // Else it has its maker's name.
  Lock lock(mutex);
  for (;;) {
    stream->changed.wait(lock, [&] { return !stream->queue.empty() || stream->destroyed; });
    if (stream->queue.empty())
      break;
    auto operation = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    operation();
    lock.lock();
    stream->completed++;
    stream->changed.notify_all();
  }
  streams.erase(stream); // not freed: events may still point at it
}

void destroy(CUstream stream, Lock &) {
  stream->destroyed = true;
  stream->changed.notify_all();
}

// What CU_STREAM_PER_THREAD stands for in each context.
thread_local struct ThreadStreams : std::map<CUcontext, CUstream> {
  ~ThreadStreams() {
    if (!initialized) // a forked child has none of the streams' threads
      return;
    Lock lock(mutex);
    for (auto [context, stream] : *this)
      destroy(stream, lock);
  }
} thread_streams;

bool reached(Mark mark, Lock &) { return !mark.stream || mark.stream->completed >= mark.position; }

void wait_for(Mark mark) {
  Lock lock(mutex);
  while (!reached(mark, lock))
    mark.stream->changed.wait(lock);
}

void push(CUstream stream, std::function<void()> operation, Lock &) {
  stream->queue.push_back(std::move(operation));
  stream->submitted++;
  stream->changed.notify_all();
}

void push_wait(CUstream stream, Mark mark, Lock &lock) {
  if (!reached(mark, lock))
    push(stream, [mark] { wait_for(mark); }, lock);
}

// The legacy default stream and the blocking streams of its context wait for each other.
void order_with_default_stream(CUstream stream, Lock &lock) {
  CUstream legacy = stream->context->default_stream;
  for (CUstream other : streams) {
    bool blocking = !((stream->flags | other->flags) & CU_STREAM_NON_BLOCKING);
    if (blocking && other->context == stream->context && (stream == legacy) != (other == legacy))
      push_wait(stream, {other, other->submitted}, lock);
  }
}

CUresult take_fault(Mark mark) {
  return mark.stream ? mark.stream->context->fault.exchange(CUDA_SUCCESS) : CUDA_SUCCESS;
}

} // namespace

CUstream new_stream(CUcontext context, unsigned flags) {
  auto stream = new CUstream_st{context, flags};
  Lock lock(mutex);
  streams.insert(stream);
  std::thread(run_stream, stream).detach();
  return stream;
}

CUcontext context_of(CUstream stream) { return stream->context; }
bool is_blocking(CUstream stream) { return !(stream->flags & CU_STREAM_NON_BLOCKING); }

CUresult resolve(CUstream &stream) {
  if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    CUcontext context = current_context();
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    CUstream &meant =
        stream == CU_STREAM_PER_THREAD ? thread_streams[context] : context->default_stream;
    if (!meant)
      meant = new_stream(context, 0);
    stream = meant;
  }
  Lock lock(mutex);
  return streams.count(stream) && !stream->destroyed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult enqueue(CUstream stream, std::function<void()> operation) {
  TRY(resolve(stream));
  if (captured(stream, operation))
    return CUDA_SUCCESS;
  TRY(outside_capture(stream));
  auto delayed = [operation = std::move(operation), delay = delay_us()] {
    std::this_thread::sleep_for(std::chrono::microseconds(delay));
    operation();
  };
  Lock lock(mutex);
  order_with_default_stream(stream, lock);
  push(stream, std::move(delayed), lock);
  return CUDA_SUCCESS;
}

Mark mark_end(CUstream stream, std::function<void()> on_reached) {
  Lock lock(mutex);
  order_with_default_stream(stream, lock);
  if (on_reached && stream->completed < stream->submitted)
    push(stream, std::move(on_reached), lock);
  else if (on_reached)
    on_reached();
  return {stream, stream->submitted};
}

void enqueue_wait(CUstream stream, Mark mark) {
  Lock lock(mutex);
  push_wait(stream, mark, lock);
}

bool reached(Mark mark) {
  Lock lock(mutex);
  return reached(mark, lock);
}

CUresult query(Mark mark) { return reached(mark) ? take_fault(mark) : CUDA_ERROR_NOT_READY; }

CUresult synchronize(Mark mark) {
  wait_for(mark);
  return take_fault(mark);
}

CUresult synchronize(CUstream stream) {
  TRY(resolve(stream));
  TRY(outside_capture(stream));
  TRY(unsafe_call());
  Mark end = mark_end(stream);
  spinning_waits += !reached(end);
  return synchronize(end);
}

void drain(CUcontext context) {
  std::vector<Mark> ends;
  Lock lock(mutex);
  for (CUstream stream : streams)
    if (!context || stream->context == context)
      ends.push_back({stream, stream->submitted});
  lock.unlock();
  for (Mark end : ends)
    wait_for(end);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  ENTER_WITH_CONTEXT();
  *stream = new_stream(current_context(), flags);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
  ENTER();
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER();
  Lock lock(mutex);
  REQUIRE(streams.count(stream), CUDA_ERROR_INVALID_HANDLE);
  destroy(stream, lock);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER();
  return synchronize(stream);
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER();
  TRY(resolve(stream));
  TRY(outside_capture(stream));
  TRY(unsafe_call());
  return query(mark_end(stream));
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  ENTER();
  TRY(resolve(stream));
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) {
  ENTER();
  TRY(resolve(stream));
  *flags = stream->flags;
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  ENTER();
  return enqueue(stream, [=] { function(argument); });
}
