/* Batch I/O: performed when its status is asked for, last request first. */
#include "library.h"

struct Batch {
  unsigned capacity, count;
  CUfileIOParams_t requests[];
};

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *handle, unsigned capacity) {
  ENTER();
  struct Batch *batch = calloc(1, sizeof *batch + capacity * sizeof *batch->requests);
  batch->capacity = capacity;
  *handle = batch;
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t handle, unsigned count,
                                  CUfileIOParams_t *requests, unsigned flags) {
  ENTER();
  struct Batch *batch = handle;
  if (batch->count + count > batch->capacity)
    return status(CU_FILE_BATCH_FULL);
  memcpy(batch->requests + batch->count, requests, count * sizeof *requests);
  batch->count += count;
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t handle, unsigned minimum, unsigned *count,
                                     CUfileIOEvents_t *events, struct timespec *timeout) {
  ENTER();
  struct Batch *batch = handle;
  if (*count > batch->count)
    *count = batch->count;
  for (unsigned i = 0; i < *count; i++) {
    CUfileIOParams_t *io = &batch->requests[--batch->count];
    ssize_t result =
        transfer(io->opcode == CUFILE_WRITE ? WRITE : READ, io->fh, io->u.batch.devPtr_base,
                 io->u.batch.size, io->u.batch.file_offset, io->u.batch.devPtr_offset);
    events[i] =
        (CUfileIOEvents_t){io->cookie, result < 0 ? CUFILE_FAILED : CUFILE_COMPLETE, result};
  }
  return status(CU_FILE_SUCCESS);
}

void cuFileBatchIODestroy(CUfileBatchHandle_t handle) {
  simCall(__func__);
  free(handle);
}

NO_OP(cuFileBatchIOCancel, CUfileBatchHandle_t batch)
