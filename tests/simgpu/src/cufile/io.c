/* Synchronous and stream I/O: pread and pwrite on the host's view of device memory. */
#include "library.h"

#include <fcntl.h>

static ssize_t move_bytes(enum Direction direction, CUfileHandle_t handle, CUdeviceptr address,
                          size_t size, off_t file_offset) {
  int fd = descriptor_of(handle);
  if (fd < 0)
    return io_error(-fd);
  if (!size)
    return 0;
  void *bytes = simHostView(address, size);
  if (!bytes)
    return io_error(CU_FILE_CUDA_POINTER_RANGE_ERROR);
  if (simDeviceOf(address) >= 0 && !takes_device(simDeviceOf(address)))
    return io_error(CU_FILE_INVALID_VALUE);
  if (direction == READ)
    return pread(fd, bytes, size, file_offset);
  if ((fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY)
    return io_error(CU_FILE_INVALID_FILE_OPEN_FLAG);
  /* The cause of a failed write is lost. */
  return pwrite(fd, bytes, size, file_offset) == (ssize_t)size ? (ssize_t)size : io_error(EPERM);
}

ssize_t transfer(enum Direction direction, CUfileHandle_t handle, const void *buffer, size_t size,
                 off_t file_offset, off_t buffer_offset) {
  CUdeviceptr address = (CUdeviceptr)buffer + buffer_offset;
  size_t limit = registered_size(buffer);
  ssize_t result = limit && buffer_offset + size > limit
                       ? io_error(CU_FILE_INVALID_MAPPING_RANGE)
                       : move_bytes(direction, handle, address, size, file_offset);
  int cause = errno;
  count_transfer(direction, address, size, file_offset, result);
  errno = cause;
  return result;
}

static ssize_t transfer_now(const char *function, enum Direction direction, CUfileHandle_t handle,
                            const void *buffer, size_t size, off_t file_offset,
                            off_t buffer_offset) {
  int injected = simCall(function);
  if (!injected)
    return transfer(direction, handle, buffer, capped(size), file_offset, buffer_offset);
  count_transfer(direction, (CUdeviceptr)buffer + buffer_offset, size, file_offset, -1);
  return io_error(injected);
}

ssize_t cuFileRead(CUfileHandle_t file, void *buffer, size_t size, off_t file_offset,
                   off_t buffer_offset) {
  return transfer_now(__func__, READ, file, buffer, size, file_offset, buffer_offset);
}

ssize_t cuFileWrite(CUfileHandle_t file, const void *buffer, size_t size, off_t file_offset,
                    off_t buffer_offset) {
  return transfer_now(__func__, WRITE, file, buffer, size, file_offset, buffer_offset);
}

/* ---- Stream I/O: the size and the offsets are read when the stream gets there ---- */

struct Request {
  enum Direction direction;
  CUfileHandle_t file;
  void *buffer;
  size_t *size;
  off_t *file_offset, *buffer_offset;
  ssize_t *result;
};

static void perform(void *argument) {
  struct Request *request = argument;
  *request->result = transfer(request->direction, request->file, request->buffer, *request->size,
                              *request->file_offset, *request->buffer_offset);
  free(request);
}

static CUfileError_t submit(struct Request request, CUstream stream) {
  struct Request *queued = malloc(sizeof request);
  *queued = request;
  CUresult error = cuLaunchHostFunc(stream, perform, queued);
  if (error)
    free(queued);
  return (CUfileError_t){error ? CU_FILE_CUDA_DRIVER_ERROR : CU_FILE_SUCCESS, error};
}

CUfileError_t cuFileReadAsync(CUfileHandle_t file, void *buffer, size_t *size, off_t *file_offset,
                              off_t *buffer_offset, ssize_t *result, CUstream stream) {
  ENTER();
  return submit((struct Request){READ, file, buffer, size, file_offset, buffer_offset, result},
                stream);
}

CUfileError_t cuFileWriteAsync(CUfileHandle_t file, void *buffer, size_t *size, off_t *file_offset,
                               off_t *buffer_offset, ssize_t *result, CUstream stream) {
  ENTER();
  return submit((struct Request){WRITE, file, buffer, size, file_offset, buffer_offset, result},
                stream);
}
