// What the files of the libcuda.so.1 double share. It is written from the public cuda.h, whose
// macros give each function its versioned export name: cuMemAlloc is exported as cuMemAlloc_v2.
#pragma once
#include "../kernel/launch.h"
#include "../sim.h"

#include <atomic>
#include <cstdio>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#define TRY(call)                                                                                  \
  do {                                                                                             \
    if (auto failure = static_cast<CUresult>(call))                                                \
      return failure;                                                                              \
  } while (0)
#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))
// The first line of an entry point: checks the driver's state, counts, and injects faults.
#define ENTER()                                                                                    \
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);                                                \
  TRY(simCall(__func__))
#define ENTER_WITH_CONTEXT()                                                                       \
  ENTER();                                                                                         \
  REQUIRE(current_context(), CUDA_ERROR_INVALID_CONTEXT)

struct CUctx_st {
  CUdevice device;
  CUstream default_stream;
  std::atomic<long> references;
  std::atomic<CUresult> fault; // of a queued operation; the next wait or query reports it, once
};

#pragma GCC visibility push(hidden)

// Guards every table and queue of the driver. The tables are never destroyed, because stream
// threads outlive static destructors.
inline std::mutex mutex;
using Lock = std::unique_lock<std::mutex>;

// ---- capture.cpp ----

// Each of these three invalidates the captures that forbid the call, and then returns an error.
// For what cuda.h calls "potentially unsafe", which depends on the thread's mode.
CUresult unsafe_call();
// For a wait for a whole context, and for a use of a resolved stream that no graph can hold.
CUresult outside_capture(CUcontext context);
CUresult outside_capture(CUstream stream);
// Whether the stream is being captured. If so, the operation has joined its graph.
bool captured(CUstream stream, const std::function<void()> &operation);

// ---- controls.cpp ----

long delay_us();
bool has_host_pointers();
// Blocks for as long as copies of this size are held.
void wait_while_held(size_t size);
extern std::atomic<long> spinning_waits;

// ---- devices.cpp ----

constexpr size_t kDeviceCapacity = 4ull << 30;
extern std::atomic<bool> initialized;
bool is_device(CUdevice device);

// ---- contexts.cpp ----

CUcontext current_context();

// ---- streams.cpp ----

// A position in a stream's queue.
struct Mark {
  CUstream stream = nullptr;
  long position = 0;
};

CUstream new_stream(CUcontext context, unsigned flags);
CUcontext context_of(CUstream stream);
bool is_blocking(CUstream stream);
// Checks a handle, and replaces that of a default stream with the stream it stands for.
CUresult resolve(CUstream &stream);
CUresult enqueue(CUstream stream, std::function<void()> operation);
// The end of a resolved stream's queue. `on_reached` runs when the stream gets there.
Mark mark_end(CUstream stream, std::function<void()> on_reached = {});
void enqueue_wait(CUstream stream, Mark mark);
bool reached(Mark mark);
CUresult query(Mark mark);
CUresult synchronize(Mark mark);
CUresult synchronize(CUstream stream);
// Waits for every stream of a context, or of all contexts if it is null.
void drain(CUcontext context);

// ---- memory.cpp ----

struct Allocation {
  CUdeviceptr address = 0;
  size_t size = 0;
  SimMemoryKind kind = SIM_PAGEABLE;
  CUcontext context = nullptr;
  long serial = 0; // tells two registrations of one address apart
};

extern int memory_fd;
bool reserve_arenas();
bool in_device_arena(CUdeviceptr address);
bool is_mapped(CUdeviceptr address, size_t size);
inline CUdeviceptr address_of(const void *pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
// The allocation that holds the whole range, or an empty one.
Allocation find_allocation(CUdeviceptr address, size_t size = 1);
// What a kernel may touch: its own device's allocations, and pinned allocations.
std::vector<SimRegion> visible_regions(CUcontext context);

// ---- entry_points.cpp ----

std::string own_path();

#pragma GCC visibility pop
