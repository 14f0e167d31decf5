/* cuFile's session and settings. */
#include "library.h"

#include <ctype.h>
#include <stdio.h>

static atomic_bool is_open;
static atomic_int devices; /* Bit N is set if it works with device N. */

bool driver_is_open(void) { return is_open; }
bool takes_device(int device) { return devices >> device & 1; }

/* The one fault of a cufile.json that the double knows. */
static bool has_trailing_comma(const char *path) {
  FILE *file = path ? fopen(path, "re") : NULL;
  bool found = false;
  for (int c, last = 0; file && (c = fgetc(file)) != EOF; last = isspace(c) ? last : c)
    found |= last == ',' && (c == '}' || c == ']');
  if (file)
    fclose(file);
  return found;
}

/* The numbers are those of CUDA_VISIBLE_DEVICES, where there is one digit for each board. */
static bool is_shown(int device) {
  const char *chosen = getenv("CUFILE_VISIBLE_DEVICES"), *all = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen || (all && !isdigit(*all)))
    return true;
  return strchr(chosen, all ? all[2 * device] : '0' + device);
}

int ensure_driver(void) {
  if (is_open)
    return CU_FILE_SUCCESS;
  if (has_trailing_comma(getenv("CUFILE_ENV_PATH_JSON")))
    return CU_FILE_DRIVER_INVALID_PROPS;
  int count = 0;
  if (cuInit(0) || cuDeviceGetCount(&count))
    return CU_FILE_DRIVER_NOT_INITIALIZED;
  for (int device = 0; device < count; device++) {
    CUcontext context;
    if (is_shown(device) && cuDevicePrimaryCtxRetain(&context, device))
      return CU_FILE_CUDA_DRIVER_ERROR;
    devices |= is_shown(device) << device;
  }
  is_open = true;
  return CU_FILE_SUCCESS;
}

CUfileError_t cuFileDriverOpen(void) {
  ENTER();
  return status(ensure_driver());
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
  *properties = (CUfileDrvProps_t){
      .nvfs = {.poll_thresh_size = 4,
               .max_direct_io_size = 16384,
               .dstatusflags = claims_dma() << CU_FILE_NVME_SUPPORTED},
      .max_batch_io_size = 128,
  };
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileDriverGetP2PFlags(CUfileDriverStatusFlags_t kind, CUfileP2PFlags_t *flags) {
  ENTER();
  if (kind >= CU_FILE_MAX_TARGET_TYPES)
    return status(CU_FILE_INVALID_VALUE);
  *flags = 0;
  return status(CU_FILE_SUCCESS);
}
