/* Registration of files. A handle points into a table that is indexed by the caller's descriptor.
 */
#include "library.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

enum { MAX_DESCRIPTORS = 1 << 20 };

/* One more than the double's own descriptor of the file; 0 where none is registered. */
static atomic_int reopened[MAX_DESCRIPTORS];

/* The caller's descriptor, or -1 if this is not a handle. */
static int index_of(CUfileHandle_t handle) {
  size_t index = ((uintptr_t)handle - (uintptr_t)reopened) / sizeof *reopened;
  return index < MAX_DESCRIPTORS ? index : -1;
}

int descriptor_of(CUfileHandle_t handle) {
  int index = index_of(handle), entry = index < 0 ? 0 : reopened[index];
  if (!entry)
    return -CU_FILE_HANDLE_NOT_REGISTERED;
  return fcntl(index, F_GETFD) < 0 ? -EBADF : entry - 1;
}

static int register_file(CUfileHandle_t *handle, const CUfileDescr_t *description) {
  int code = ensure_driver();
  if (code)
    return code;
  if (!handle || !description || description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD)
    return CU_FILE_INVALID_VALUE;
  int fd = description->handle.fd, flags = fcntl(fd, F_GETFL);
  struct stat file;
  if (fd >= MAX_DESCRIPTORS || fstat(fd, &file))
    return CU_FILE_INVALID_VALUE;
  if (!S_ISREG(file.st_mode))
    return CU_FILE_INVALID_FILE_TYPE;
  if (flags & (O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_TMPFILE))
    return CU_FILE_INVALID_FILE_OPEN_FLAG;

  /* Like cuFile, opens the file again for unaligned I/O, and by its name, which it may have lost.
   */
  char link[40], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  bool named = readlink(link, path, sizeof path - 1) > 0;
  int own = named ? open(flags & O_DIRECT ? path : link, (flags & O_ACCMODE) | O_CLOEXEC) : -1;
  if (own < 0)
    return CU_FILE_GETNEWFD_FAILED;
  if (!atomic_compare_exchange_strong(&reopened[fd], &(int){0}, own + 1)) {
    close(own);
    return CU_FILE_HANDLE_ALREADY_REGISTERED;
  }
  *handle = (CUfileHandle_t)&reopened[fd];
  return CU_FILE_SUCCESS;
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *description) {
  int injected = simCall(__func__);
  int code = injected ? injected : register_file(handle, description);
  count_registration(code == CU_FILE_SUCCESS);
  return status(code);
}

void cuFileHandleDeregister(CUfileHandle_t handle) {
  simCall(__func__);
  int index = index_of(handle), entry = index < 0 ? 0 : atomic_exchange(&reopened[index], 0);
  if (entry) {
    close(entry - 1);
    count_deregistration();
  }
}
