// Allocations. Device addresses are inaccessible in this process; `shadow` has their bytes.
#include "driver.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

constexpr size_t kArenaSize = 160ull << 30; // addresses are never reused
constexpr size_t kGranule = 1 << 16;
constexpr CUdeviceptr kDeviceArena = SIM_BASE_ADDRESS, kPinnedArena = kDeviceArena + kArenaSize;

int memory_fd;
static char *shadow; // a readable mapping of the device arena
static auto &allocations = *new std::map<CUdeviceptr, Allocation>;

bool reserve_arenas() {
  memory_fd = memfd_create("simgpu", MFD_CLOEXEC);
  if (memory_fd < 0 || ftruncate(memory_fd, 2 * kArenaSize)) {
    perror("simgpu: memory file");
    return false;
  }
  void *base = reinterpret_cast<void *>(kDeviceArena);
  void *reserved =
      mmap(base, 2 * kArenaSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void *readable =
      mmap(nullptr, kArenaSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, memory_fd, 0);
  if (reserved != base || readable == MAP_FAILED) {
    perror("simgpu: address space");
    return false;
  }
  madvise(readable, kArenaSize, MADV_DONTDUMP);
  shadow = static_cast<char *>(readable);
  return true;
}

bool in_device_arena(CUdeviceptr address) { return address - kDeviceArena < kArenaSize; }
static bool in_pinned_arena(CUdeviceptr address) { return address - kPinnedArena < kArenaSize; }
static size_t round_up(size_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

bool is_mapped(CUdeviceptr address, size_t size) {
  size_t lead = address % getpagesize();
  return !msync(reinterpret_cast<void *>(address - lead), lead + size, MS_ASYNC);
}

Allocation find_allocation(CUdeviceptr address, size_t size) {
  Lock lock(mutex);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin())
    return {};
  const Allocation &found = std::prev(after)->second;
  size_t offset = address - found.address;
  return offset < found.size && size <= found.size - offset ? found : Allocation{};
}

static void track(CUdeviceptr address, size_t size, SimMemoryKind kind, Lock &) {
  static long serial;
  allocations[address] = {address, size, kind, current_context(), ++serial};
}

std::vector<SimRegion> visible_regions(CUcontext context) {
  std::vector<SimRegion> regions;
  Lock lock(mutex);
  for (auto &[address, allocation] : allocations)
    if (in_pinned_arena(address) ||
        (in_device_arena(address) && allocation.context->device == context->device))
      regions.push_back({address, allocation.size});
  return regions;
}

static size_t live_bytes(SimMemoryKind kind, CUcontext context) {
  size_t total = 0;
  Lock lock(mutex);
  for (auto &[address, allocation] : allocations)
    if (allocation.kind == kind && (!context || allocation.context == context))
      total += allocation.size;
  return total;
}

static CUresult allocate(CUdeviceptr *address, size_t size, SimMemoryKind kind) {
  static std::atomic<size_t> used;
  TRY(unsafe_call());
  REQUIRE(size <= kDeviceCapacity, CUDA_ERROR_OUT_OF_MEMORY);
  size_t offset = used.fetch_add(round_up(size) + kGranule); // leaves a guard gap
  REQUIRE(offset + size <= kArenaSize, CUDA_ERROR_OUT_OF_MEMORY);
  *address = (kind == SIM_DEVICE ? kDeviceArena : kPinnedArena) + offset;
  if (kind == SIM_DEVICE) {
    memset(shadow + offset, 0xCD, size); // so that uninitialized memory does not pass for zeros
  } else {
    void *mapped = mmap(reinterpret_cast<void *>(*address), round_up(size), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_FIXED, memory_fd, *address - SIM_BASE_ADDRESS);
    REQUIRE(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  }
  Lock lock(mutex);
  track(*address, size, kind, lock);
  return CUDA_SUCCESS;
}

static CUresult release(CUdeviceptr address) {
  TRY(unsafe_call());
  drain(nullptr);
  Lock lock(mutex);
  auto entry = allocations.extract(address);
  REQUIRE(entry, CUDA_ERROR_INVALID_VALUE);
  size_t size = round_up(entry.mapped().size);
  mmap(reinterpret_cast<void *>(address), size, PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  fallocate(memory_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, address - SIM_BASE_ADDRESS,
            size);
  return CUDA_SUCCESS;
}

SimMemoryKind simMemoryKind(CUdeviceptr address, size_t size) {
  return find_allocation(address, size).kind;
}
size_t simLiveBytes(SimMemoryKind kind) { return live_bytes(kind, nullptr); }

int simDeviceOf(CUdeviceptr address) {
  Allocation found = find_allocation(address);
  return found.kind == SIM_DEVICE ? found.context->device : -1;
}

void *simHostView(CUdeviceptr address, size_t size) {
  if (!in_device_arena(address))
    return reinterpret_cast<void *>(address);
  return simMemoryKind(address, size) == SIM_DEVICE ? shadow + (address - kDeviceArena) : nullptr;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER_WITH_CONTEXT();
  REQUIRE(size, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(live_bytes(SIM_DEVICE, current_context()) + size <= kDeviceCapacity,
          CUDA_ERROR_OUT_OF_MEMORY);
  return allocate(address, size, SIM_DEVICE);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER();
  return in_device_arena(address) ? release(address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  ENTER_WITH_CONTEXT();
  *total = kDeviceCapacity;
  *available = kDeviceCapacity - live_bytes(SIM_DEVICE, current_context());
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned) {
  ENTER_WITH_CONTEXT();
  CUdeviceptr address = 0;
  if (size)
    TRY(allocate(&address, size, SIM_PINNED));
  *pointer = reinterpret_cast<void *>(address);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **pointer, size_t size) {
  ENTER();
  return cuMemHostAlloc(pointer, size, 0);
}

CUresult cuMemFreeHost(void *pointer) {
  ENTER();
  if (!pointer)
    return CUDA_SUCCESS;
  return in_pinned_arena(address_of(pointer)) ? release(address_of(pointer))
                                              : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void *pointer, size_t size, unsigned) {
  ENTER_WITH_CONTEXT();
  TRY(unsafe_call());
  CUdeviceptr address = address_of(pointer);
  REQUIRE(size && is_mapped(address, size) && !in_device_arena(address), CUDA_ERROR_INVALID_VALUE);
  Lock lock(mutex);
  auto after = allocations.lower_bound(address + size);
  if (after != allocations.begin()) {
    const Allocation &last = std::prev(after)->second;
    REQUIRE(last.address + last.size <= address, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  }
  track(address, size, SIM_PINNED, lock);
  return CUDA_SUCCESS;
}

// It does not wait for the streams: CUDA does not promise that it will.
CUresult cuMemHostUnregister(void *pointer) {
  ENTER();
  TRY(unsafe_call());
  CUdeviceptr address = address_of(pointer);
  REQUIRE(!in_device_arena(address) && !in_pinned_arena(address), CUDA_ERROR_INVALID_VALUE);
  Lock lock(mutex);
  return allocations.erase(address) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}
