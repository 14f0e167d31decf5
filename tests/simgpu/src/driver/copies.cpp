// Copies, which block or not as "API synchronization behavior" in CUDA's documentation allows.
#include "driver.h"

static std::atomic<long> stale_copies;

long simStaleCopies() { return stale_copies; }

// Whether a range that was pinned when its copy was queued has lost its registration or its pages.
static bool is_stale(const Allocation &queued, CUdeviceptr address, size_t size) {
  return queued.kind == SIM_PINNED &&
         (find_allocation(address).serial != queued.serial || !is_mapped(address, size));
}

// A pageable source is staged during the call; any other is read when the stream gets there.
static CUresult copy_async(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  TRY(resolve(stream));
  if (!size)
    return CUDA_SUCCESS;
  void *target = simHostView(to, size);
  auto source = static_cast<const char *>(simHostView(from, size));
  Allocation written = find_allocation(to), read = find_allocation(from);
  // A range that starts in an allocation has to end in it.
  REQUIRE(target && written.kind == simMemoryKind(to, size), CUDA_ERROR_INVALID_VALUE);
  REQUIRE(source && read.kind == simMemoryKind(from, size), CUDA_ERROR_INVALID_VALUE);

  std::string staged = read.kind == SIM_PAGEABLE ? std::string(source, size) : "";
  TRY(enqueue(stream, [=, staged = std::move(staged)] {
    auto stale = [&] { return is_stale(written, to, size) || is_stale(read, from, size); };
    if (!stale()) {
      memmove(target, staged.empty() ? source : staged.data(), size);
      if (!stale())
        return;
    }
    fprintf(stderr, "simgpu: host memory was unregistered or unmapped under a queued copy\n");
    stale_copies++;
    context_of(stream)->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  }));
  return written.kind == SIM_PAGEABLE ? synchronize(stream) : CUDA_SUCCESS;
}

// Even a "synchronous" copy to the device may return early, unless its source is pinned.
static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  TRY(copy_async(to, from, size, nullptr));
  bool blocks = !in_device_arena(to) || simMemoryKind(from, size) == SIM_PINNED;
  return blocks ? synchronize(CU_STREAM_LEGACY) : CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  ENTER_WITH_CONTEXT();
  return copy(to, from, size);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  ENTER_WITH_CONTEXT();
  return copy(to, address_of(from), size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  ENTER_WITH_CONTEXT();
  return copy(address_of(to), from, size);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER();
  return copy_async(to, from, size, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(in_device_arena(to), CUDA_ERROR_INVALID_VALUE);
  return copy_async(to, address_of(from), size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(in_device_arena(from), CUDA_ERROR_INVALID_VALUE);
  return copy_async(address_of(to), from, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER_WITH_CONTEXT();
  return copy_async(to, from, size, stream);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *, size_t *, size_t, CUstream stream) {
  ENTER();
  REQUIRE(stream && stream != CU_STREAM_LEGACY, CUDA_ERROR_INVALID_VALUE);
  for (size_t i = 0; i < count; i++)
    TRY(copy_async(to[i], from[i], sizes[i], stream));
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  ENTER_WITH_CONTEXT();
  if (!size)
    return CUDA_SUCCESS;
  REQUIRE(simMemoryKind(to, size) != SIM_PAGEABLE, CUDA_ERROR_INVALID_VALUE);
  return enqueue(stream, [=, target = simHostView(to, size)] { memset(target, value, size); });
}
