/* A libcufile.so.0 that hands every call to NVIDIA's, so that the controls work on that one too. */
#include "../cufile/library.h"

#include <dlfcn.h>
#include <err.h>
#include <pthread.h>

static void *library;

static void load(void) {
  if (!(library = dlopen(REAL_CUFILE, RTLD_NOW)))
    errx(2, "simgpu: %s", dlerror());
}

static void *find(const char *name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  return dlsym(library, name);
}

#define REAL(name) ((__typeof__(name) *)find(#name))

/* No function has more than seven arguments, and each is an integer or a pointer. */
#define FORWARD(name)                                                                              \
  CUfileError_t front_##name(long a, long b, long c, long d, long e, long f, long g) asm(#name);   \
  CUfileError_t front_##name(long a, long b, long c, long d, long e, long f, long g) {             \
    int injected = simCall(#name);                                                                 \
    return injected ? status(injected)                                                             \
                    : ((__typeof__(front_##name) *)find(#name))(a, b, c, d, e, f, g);              \
  }
#include "forwarded.inc"

ssize_t cuFileRead(CUfileHandle_t file, void *buffer, size_t size, off_t file_offset,
                   off_t buffer_offset) {
  int injected = simCall(__func__);
  return injected ? io_error(injected)
                  : REAL(cuFileRead)(file, buffer, capped(size), file_offset, buffer_offset);
}

ssize_t cuFileWrite(CUfileHandle_t file, const void *buffer, size_t size, off_t file_offset,
                    off_t buffer_offset) {
  int injected = simCall(__func__);
  return injected ? io_error(injected)
                  : REAL(cuFileWrite)(file, buffer, capped(size), file_offset, buffer_offset);
}

/* The one answer that is ever changed. */
CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *properties) {
  ENTER();
  CUfileError_t answer = REAL(cuFileDriverGetProperties)(properties);
  if (!answer.err && claims_dma())
    properties->nvfs.dstatusflags |= 1 << CU_FILE_NVME_SUPPORTED;
  return answer;
}
