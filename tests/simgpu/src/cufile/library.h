/* What the files of the libcufile.so.0 double share. It is written from the public cufile.h. */
#pragma once
#define _GNU_SOURCE
#include "../sim.h"

#include <cufile.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first line of an entry point: counts the call and injects faults. */
#define ENTER()                                                                                    \
  do {                                                                                             \
    int injected = simCall(__func__);                                                              \
    if (injected)                                                                                  \
      return status(injected);                                                                     \
  } while (0)
#define NO_OP(name, ...)                                                                           \
  CUfileError_t name(__VA_ARGS__) { return status(simCall(__func__)); }

enum Direction { READ, WRITE };

static inline CUfileError_t status(int code) {
  return (CUfileError_t){(CUfileOpError)code, CUDA_SUCCESS};
}

/* Whatever cufile.h says, the library leaves its own codes in errno too. */
static inline ssize_t io_error(int code) {
  errno = code;
  return -1;
}

#pragma GCC visibility push(hidden)

/* ---- controls.c ---- */

bool claims_dma(void);
enum SimCufileMode current_mode(void);
size_t capped(size_t size);

/* ---- driver.c ---- */

bool driver_is_open(void);
/* Opens the driver unless it is open, as the first use of cuFile does. Returns a CUfileOpError. */
int ensure_driver(void);
bool takes_device(int device);

/* ---- buffers.c ---- */

/* 0 unless a registered buffer begins there. */
size_t registered_size(const void *base);

/* ---- handles.c ---- */

/* The descriptor to do a handle's I/O on. Otherwise an errno or a CUfileOpError, negated. */
int descriptor_of(CUfileHandle_t handle);

/* ---- io.c ---- */

/* Returns what cuFileRead and cuFileWrite do, and enters the transfer in the statistics. */
ssize_t transfer(enum Direction direction, CUfileHandle_t handle, const void *buffer, size_t size,
                 off_t file_offset, off_t buffer_offset);

/* ---- stats.c ---- */

void count_transfer(enum Direction direction, CUdeviceptr address, size_t size, off_t file_offset,
                    ssize_t result);
void count_registration(bool succeeded);
void count_deregistration(void);

#pragma GCC visibility pop
