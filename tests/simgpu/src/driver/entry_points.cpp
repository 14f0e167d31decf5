// How callers find the functions.
#include "driver.h"

#include <dlfcn.h>

std::string own_path() {
  Dl_info info;
  dladdr(&memory_fd, &info);
  return info.dli_fname;
}

// Callers need this symbol to exist. The tables behind it are private, so it refuses them all.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
  simCall(__func__);
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

// Finds the newest export of a name. Some callers insist that every name resolves.
CUresult cuGetProcAddress(const char *symbol, void **function, int cuda_version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  static void *self = dlopen(own_path().c_str(), RTLD_NOW | RTLD_NOLOAD);
  std::string name = symbol;
  bool wants_first_abi =
      cuda_version < 13000 && (name == "cuCtxGetDevice" || name == "cuCtxSynchronize");
  bool wants_missing_abi = cuda_version >= 12050 && name == "cuStreamGetCtx";
  *function = nullptr;
  for (const char *suffix : {"_v4", "_v3", "_v2", ""})
    if (!*function && !wants_missing_abi && !(wants_first_abi && *suffix))
      *function = dlsym(self, (name + suffix).c_str());
  if (!*function)
    *function = reinterpret_cast<void *>(not_supported);
  if (status)
    *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

// The driver still exports the names without a version, and these take the same arguments.
// clang-format off
#define UNVERSIONED(name, parameters, arguments) \
  extern "C" CUresult first_##name parameters asm(#name); \
  CUresult first_##name parameters { return name arguments; }

UNVERSIONED(cuCtxPopCurrent, (CUcontext *context), (context))
UNVERSIONED(cuCtxPushCurrent, (CUcontext context), (context))
UNVERSIONED(cuDeviceGetUuid, (CUuuid *uuid, CUdevice device), (uuid, device))
UNVERSIONED(cuDevicePrimaryCtxRelease, (CUdevice device), (device))
UNVERSIONED(cuEventDestroy, (CUevent event), (event))
UNVERSIONED(cuEventElapsedTime, (float *elapsed, CUevent start, CUevent end), (elapsed, start, end))
UNVERSIONED(cuStreamDestroy, (CUstream stream), (stream))
// clang-format on
