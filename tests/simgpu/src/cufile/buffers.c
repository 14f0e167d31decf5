/* Registration of buffers. */
#include "library.h"

#include <pthread.h>

struct Buffer {
  const void *base;
  size_t size;
  struct Buffer *next;
};

static struct Buffer *buffers;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct Buffer **find(const void *base) {
  struct Buffer **link = &buffers;
  while (*link && (*link)->base != base)
    link = &(*link)->next;
  return link;
}

size_t registered_size(const void *base) {
  pthread_mutex_lock(&mutex);
  size_t size = *find(base) ? (*find(base))->size : 0;
  pthread_mutex_unlock(&mutex);
  return size;
}

CUfileError_t cuFileBufRegister(const void *base, size_t size, int flags) {
  ENTER();
  int code = ensure_driver();
  if (code || !simHostView((CUdeviceptr)base, size))
    return status(code ? code : CU_FILE_CUDA_POINTER_RANGE_ERROR);
  pthread_mutex_lock(&mutex);
  struct Buffer **link = find(base);
  if (*link)
    code = CU_FILE_MEMORY_ALREADY_REGISTERED;
  else
    *(*link = malloc(sizeof **link)) = (struct Buffer){base, size};
  pthread_mutex_unlock(&mutex);
  return status(code);
}

CUfileError_t cuFileBufDeregister(const void *base) {
  ENTER();
  pthread_mutex_lock(&mutex);
  struct Buffer **link = find(base), *found = *link;
  if (found)
    *link = found->next;
  pthread_mutex_unlock(&mutex);
  int code = found ? CU_FILE_SUCCESS : CU_FILE_MEMORY_NOT_REGISTERED;
  free(found);
  return status(code);
}
