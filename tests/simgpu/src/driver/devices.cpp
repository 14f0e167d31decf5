// Initialization, and what the devices are. None of it creates a context.
#include "driver.h"

#include <pthread.h>

std::atomic<bool> initialized;

static int device_count;
static int boards[SIM_DEVICE_COUNT]; // by ordinal, the place in the machine

bool is_device(CUdevice device) { return device >= 0 && device < device_count; }

// machine.py puts the boards on the same buses.
static int pci_bus(CUdevice device) { return 0x17 + 0x10 * boards[device]; }

// CUDA_VISIBLE_DEVICES lists boards by number, and ends at the first entry that names none.
static void find_devices() {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (; device_count < SIM_DEVICE_COUNT; device_count++)
      boards[device_count] = device_count;
    return;
  }
  for (unsigned seen = 0;;) {
    char *end;
    long board = strtol(list, &end, 10);
    if (end == list || board < 0 || board >= SIM_DEVICE_COUNT || seen & 1 << board)
      return;
    seen |= 1 << board;
    boards[device_count++] = board;
    list = end + (*end == ',');
  }
}

// As with the real driver, a child forked after initialization cannot use CUDA.
__attribute__((constructor)) static void guard_forks() {
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                 [] {
                   mutex.unlock();
                   initialized = false;
                 });
}

CUresult cuInit(unsigned) {
  static std::once_flag once;
  TRY(simCall(__func__));
  std::call_once(once, [] {
    find_devices();
    initialized = device_count && reserve_arenas();
  });
  REQUIRE(device_count, CUDA_ERROR_NO_DEVICE);
  return initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) {
  TRY(simCall(__func__));
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  ENTER();
  *count = device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER();
  REQUIRE(is_device(ordinal), CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  snprintf(name, size, "Simulated GPU %d", boards[device]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice) {
  ENTER();
  *size = kDeviceCapacity;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
    *value = 8;
    break;
  case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    *value = 1;
    break;
  case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    *value = has_host_pointers();
    break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    *value = SIM_WARP_SIZE;
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    *value = SIM_MAX_BLOCK_THREADS;
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
    *value = SIM_MAX_DYNAMIC_SHARED;
    break;
  case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
    *value = pci_bus(device);
    break;
  default:
    *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  snprintf(id, size, "0000:%02X:00.0", pci_bus(device));
  return CUDA_SUCCESS;
}

int simDeviceUuid(CUdevice device, char uuid[16]) {
  if (is_device(device))
    memset(uuid, 0x51 + boards[device], 16);
  return is_device(device);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  ENTER();
  return simDeviceUuid(device, uuid->bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
