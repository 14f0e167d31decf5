/* cuFile's session and settings. Unless SIMGPU_GDS is 1, its driver does not open. */
#include "library.h"

static atomic_bool is_open;

bool driver_is_open(void) { return is_open; }
bool ensure_driver(void) { return is_open || (is_open = gds_enabled() && !cuInit(0)); }

CUfileError_t cuFileDriverOpen(void) {
  ENTER();
  return status(ensure_driver() ? CU_FILE_SUCCESS : CU_FILE_DRIVER_NOT_INITIALIZED);
}

CUfileError_t cuFileDriverClose(void) {
  ENTER();
  is_open = false;
  return status(CU_FILE_SUCCESS);
}

/* cufile.h renames the function above, and the library exports both names. */
CUfileError_t unversioned_close(void) __asm__("cuFileDriverClose");
CUfileError_t unversioned_close(void) { return cuFileDriverClose(); }

// clang-format off
NO_OP(cuFileDriverSetPollMode, bool poll, size_t threshold)
NO_OP(cuFileDriverSetMaxCacheSize, size_t size)
NO_OP(cuFileDriverSetMaxPinnedMemSize, size_t size)
NO_OP(cuFileBufDeregister, const void *buffer)
NO_OP(cuFileStreamRegister, CUstream stream, unsigned flags)
NO_OP(cuFileStreamDeregister, CUstream stream)
// clang-format on

CUfileError_t cuFileGetVersion(int *version) {
  ENTER();
  *version = 1200;
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *properties) {
  ENTER();
  *properties = (CUfileDrvProps_t){.max_batch_io_size = 128};
  if (gds_enabled()) {
    properties->nvfs.major_version = 2;
    properties->nvfs.minor_version = 26;
    properties->nvfs.poll_thresh_size = 4;
    properties->nvfs.max_direct_io_size = 16384;
    properties->nvfs.dstatusflags = 1 << CU_FILE_NVME_SUPPORTED;
  }
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileBufRegister(const void *buffer, size_t size, int flags) {
  ENTER();
  bool valid = simHostView((CUdeviceptr)buffer, size);
  return status(valid ? CU_FILE_SUCCESS : CU_FILE_CUDA_POINTER_RANGE_ERROR);
}
