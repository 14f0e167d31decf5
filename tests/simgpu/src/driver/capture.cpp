// Stream capture: its modes, the calls that they forbid, and graphs of the captured operations.
#include "driver.h"

#include <map>
#include <thread>

struct CUgraph_st {
  std::vector<std::function<void()>> operations;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  cuuint64_t id;
  CUgraph graph;
  bool invalidated = false;
};

auto &captures = *new std::map<CUstream, Capture>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Invalidates the captures that a call conflicts with. Returns `error` if there are any.
template <class Conflicts> CUresult invalidate(CUresult error, Conflicts conflicts) {
  CUresult result = CUDA_SUCCESS;
  Lock lock(mutex);
  for (auto &[stream, capture] : captures)
    if (conflicts(stream, capture))
      capture.invalidated = true, result = error;
  return result;
}

bool orders_with(CUstream stream, CUstream captured) {
  return stream == context_of(captured)->default_stream && is_blocking(captured);
}

} // namespace

CUresult unsafe_call() {
  return invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](CUstream, const Capture &capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
      return false;
    if (capture.thread == std::this_thread::get_id())
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
  });
}

CUresult outside_capture(CUcontext context) {
  return invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    [=](CUstream captured, Capture &) { return context_of(captured) == context; });
}

CUresult outside_capture(CUstream stream) {
  TRY(invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                 [=](CUstream captured, Capture &) { return orders_with(stream, captured); }));
  return invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    [=](CUstream captured, Capture &) { return captured == stream; });
}

bool captured(CUstream stream, const std::function<void()> &operation) {
  Lock lock(mutex);
  auto found = captures.find(stream);
  if (found != captures.end())
    found->second.graph->operations.push_back(operation);
  return found != captures.end();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);
  REQUIRE(unsigned(*mode) <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static cuuint64_t last;
  ENTER();
  TRY(resolve(stream));
  REQUIRE(stream != context_of(stream)->default_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Lock lock(mutex);
  REQUIRE(!captures.count(stream), CUDA_ERROR_ILLEGAL_STATE);
  captures[stream] = {mode, std::this_thread::get_id(), ++last, new CUgraph_st};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  ENTER();
  TRY(resolve(stream));
  Lock lock(mutex);
  auto ended = captures.extract(stream);
  REQUIRE(ended, CUDA_ERROR_ILLEGAL_STATE);
  *graph = ended.mapped().invalidated ? nullptr : ended.mapped().graph;
  return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

// Asking about the legacy stream beside the capture of a blocking one fails, but spoils nothing.
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **, const CUgraphEdgeData **,
                                size_t *) {
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);
  TRY(resolve(stream));
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  Lock lock(mutex);
  for (auto &[captured, capture] : captures) {
    REQUIRE(!orders_with(stream, captured), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (captured != stream)
      continue;
    *status = capture.invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                  : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id)
      *id = capture.id;
    if (graph)
      *graph = capture.graph;
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  ENTER();
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  ENTER();
  *count = graph->operations.size();
  return nodes ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
  ENTER();
  *executable = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTER();
  for (const auto &operation : executable->operations)
    TRY(enqueue(stream, operation));
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  return CUDA_SUCCESS;
}
