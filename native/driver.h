// The CUDA driver, as one table of functions. HIP has each under another name.
#pragma once

#include "failure.h"
#include "library.h"

namespace gds {

using Context = struct OpaqueContext *;
using Stream = struct OpaqueStream *;
using Event = struct OpaqueEvent *;

struct Driver {
  static constexpr int kNeedsNewerDriver = 36, kNotReady = 600, kNotSupported = 801;
  static constexpr int kOrderedWithCapture = 906;
  static constexpr unsigned kStreamNonBlocking = 1, kPinnedForAllContexts = 1;
  static constexpr unsigned kEventSleeps = 1, kEventWithoutTiming = 2;
  static constexpr int kCaptureRelaxed = 2;
  static constexpr int kTakesHostPointers = 91; // an attribute of a device
  // Attributes of a pointer, and one value of the first.
  static constexpr int kMemoryType = 2, kRangeStart = 11, kRangeSize = 12, kHostMemory = 1;

  // CUmemcpyAttributes.
  struct BatchAttributes {
    int access_order = 1; // The sources are read in the stream's order.
    int hints[4] = {};
    // PREFER_OVERLAP_WITH_COMPUTE is reported to slow large copies within a GPU twentyfold.
    unsigned flags = 0;
  };

  Library library{"libcuda.so.1"};
  int (*error_name)(int, const char **) = library["cuGetErrorName"];
  int (*get_context)(Context *) = library["cuCtxGetCurrent"];
  int (*set_context)(Context) = library["cuCtxSetCurrent"];
  int (*get_device)(int *) = library["cuCtxGetDevice"];
  int (*device_attribute)(int *, int, int) = library["cuDeviceGetAttribute"];
  int (*exchange_capture_mode)(int *) = library["cuThreadExchangeStreamCaptureMode"];
  int (*is_capturing)(Stream, int *) = library["cuStreamIsCapturing"];
  int (*pin)(void *, std::size_t, unsigned) = library["cuMemHostRegister_v2"];
  int (*unpin)(void *) = library["cuMemHostUnregister"];
  int (*describe)(unsigned, int *, void **, std::byte *) = library["cuPointerGetAttributes"];
  int (*new_stream)(Stream *, unsigned) = library["cuStreamCreate"];
  int (*destroy_stream)(Stream) = library["cuStreamDestroy_v2"];
  int (*context_of)(Stream, Context *) = library["cuStreamGetCtx"];
  int (*query_stream)(Stream) = library["cuStreamQuery"];
  int (*await_stream)(Stream) = library["cuStreamSynchronize"];
  int (*new_event)(Event *, unsigned) = library["cuEventCreate"];
  int (*destroy_event)(Event) = library["cuEventDestroy_v2"];
  int (*record)(Event, Stream) = library["cuEventRecord"];
  int (*query_event)(Event) = library["cuEventQuery"];
  int (*await_event)(Event) = library["cuEventSynchronize"];
  int (*copy)(std::byte *, std::byte *, std::size_t, Stream) = library["cuMemcpyAsync"];
  int (*copy_peer)(std::byte *, Context, std::byte *, Context, std::size_t,
                   Stream) = library["cuMemcpyPeerAsync"];
  // From CUDA 13. That of 12.8 has another argument, and is left alone.
  int (*copy_batch)(std::byte **, std::byte **, std::size_t *, std::size_t, BatchAttributes *,
                    std::size_t *, std::size_t, Stream) = library.optional("cuMemcpyBatchAsync_v2");
};

inline const Driver &driver() {
  static const Driver loaded;
  return loaded;
}

inline void require(int code, Cause cause = Cause::cuda) {
  if (code) {
    const char *name = nullptr;
    driver().error_name(code, &name);
    throw Failure(cause, code, name ? name : "an unknown error");
  }
}

// The answer of a query.
inline bool is_ready(int code) {
  require(code == Driver::kNotReady ? 0 : code);
  return !code;
}

} // namespace gds
