// Copies, which block or not as "API synchronization behavior" in CUDA's documentation allows.
#include "driver.h"

// A crash of the real driver is reported at 51,828.
constexpr size_t kMostInBatch = 50'000;

static std::atomic<long> stale_copies, pageable_bytes, link_bytes, largest_batch;

long simStaleCopies() { return stale_copies; }
long simPageableBytes() { return pageable_bytes; }
long simLinkBytes() { return link_bytes; }
long simTakeLargestBatch() { return largest_batch.exchange(0); }

// Whether a range that was pinned when its copy was queued has lost its registration or its pages.
static bool is_stale(const Allocation &queued, CUdeviceptr address, size_t size) {
  return queued.kind == SIM_PINNED &&
         (find_allocation(address).serial != queued.serial || !is_mapped(address, size));
}

// A pageable source is staged during the call; any other is read when the stream gets there.
// Between devices it takes the peer call, as memory does that cuMemAlloc has not made.
static CUresult copy_async(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream,
                           bool by_peer_call = false) {
  TRY(resolve(stream));
  if (!size)
    return CUDA_SUCCESS;
  void *target = simHostView(to, size);
  auto source = static_cast<const char *>(simHostView(from, size));
  Allocation written = find_allocation(to), read = find_allocation(from);
  // A range that starts in an allocation has to end in it.
  REQUIRE(target && written.kind == simMemoryKind(to, size), CUDA_ERROR_INVALID_VALUE);
  REQUIRE(source && read.kind == simMemoryKind(from, size), CUDA_ERROR_INVALID_VALUE);
  if (written.kind == SIM_DEVICE && read.kind == SIM_DEVICE) {
    REQUIRE(by_peer_call || written.context->device == read.context->device,
            CUDA_ERROR_INVALID_VALUE);
  } else if (written.kind == SIM_DEVICE || read.kind == SIM_DEVICE) {
    link_bytes += size;
    pageable_bytes += written.kind == SIM_PAGEABLE || read.kind == SIM_PAGEABLE ? size : 0;
  }

  std::string staged = read.kind == SIM_PAGEABLE ? std::string(source, size) : "";
  TRY(enqueue(stream, [=, staged = std::move(staged)] {
    wait_while_held(size);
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

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  ENTER();
  REQUIRE(to_context && from_context, CUDA_ERROR_INVALID_CONTEXT);
  REQUIRE(!size || (simDeviceOf(to) == to_context->device &&
                    simDeviceOf(from) == from_context->device),
          CUDA_ERROR_INVALID_VALUE);
  return copy_async(to, from, size, stream, true);
}

// The copies of a batch have no order, so they run backwards.
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds,
                            CUstream stream) {
  ENTER();
  REQUIRE(stream && stream != CU_STREAM_LEGACY, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(attributes && firsts && kinds && kinds <= count && !firsts[0], CUDA_ERROR_INVALID_VALUE);
  for (size_t k = 0; k < kinds; k++) {
    unsigned order = attributes[k].srcAccessOrder;
    REQUIRE(order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(firsts[k] < count && (!k || firsts[k] > firsts[k - 1]), CUDA_ERROR_INVALID_VALUE);
    // Only the stream's order is simulated.
    REQUIRE(order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, CUDA_ERROR_NOT_SUPPORTED);
  }
  for (long most = largest_batch; most < long(count);)
    largest_batch.compare_exchange_weak(most, count);
  REQUIRE(count <= kMostInBatch, CUDA_ERROR_ILLEGAL_ADDRESS);
  for (size_t i = count; i--;) {
    REQUIRE(sizes[i], CUDA_ERROR_INVALID_VALUE);
    REQUIRE(has_host_pointers() || (in_device_arena(to[i]) && in_device_arena(from[i])),
            CUDA_ERROR_ILLEGAL_ADDRESS);
    TRY(copy_async(to[i], from[i], sizes[i], stream));
  }
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  ENTER_WITH_CONTEXT();
  if (!size)
    return CUDA_SUCCESS;
  REQUIRE(simMemoryKind(to, size) != SIM_PAGEABLE, CUDA_ERROR_INVALID_VALUE);
  return enqueue(stream, [=, target = simHostView(to, size)] { memset(target, value, size); });
}
