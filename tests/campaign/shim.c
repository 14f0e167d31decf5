/* Preloaded, it counts the system calls that a process makes through libc, and fails one on cue.
 *
 * faults.py writes calls.h, a CALL(name, number) for each function of libc that makes one. All take
 * at most six words and return one, so a single wrapper serves.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>

enum { SHORT_COUNT = -1, PAGE_BYTES = 4096 };

typedef long Function(long, long, long, long, long, long);

static struct Call {
  const char *name;
  long number; /* for syscall(2), or -1 */
  atomic_long count;
  Function *real;
} calls[] = {
#define CALL(name, number) {#name, number},
#include "calls.h"
#undef CALL
};

enum {
#define CALL(name, number) INDEX_##name,
#include "calls.h"
#undef CALL
  CALL_COUNT
};

typedef long Hook(const char *name, long first_argument);
static Hook *_Atomic hook;
static atomic_bool watching;
static atomic_long fired;
static void *allocator;
static struct {
  struct Call *call;
  long skip, code;
  bool lasting;
} fault;

/* Counts from zero. With an index, that call fails after `skip` more: once, or from then on. */
void shim_start(long index, long skip, long code, long lasting) {
  for (int i = 0; i < CALL_COUNT; i++)
    calls[i].count = 0;
  fault.call = index < 0 ? NULL : &calls[index];
  fault.skip = skip, fault.code = code, fault.lasting = lasting;
  allocator = dlsym(RTLD_DEFAULT, "PyObject_Malloc");
  fired = 0, watching = true;
}

/* Until it is replaced, the hook sees each call that the core makes of the functions of libc and
 * of syscall(2). It answers 0 to let one pass, an errno, or a negative cap on its bytes. */
void shim_intercept(Hook *function) { hook = function; }

/* Returns how many calls were made to fail. */
long shim_stop(void) {
  watching = false;
  return fired;
}

const char *shim_name(long index) { return index < CALL_COUNT ? calls[index].name : NULL; }
long shim_count(long index) { return calls[index].count; }

/* What the CUDA driver asks of the kernel is its own affair. So is the memory for Python's own
 * objects and frames: without that, Thread.start waits for ever. */
static bool exempt(struct Call *call, void *caller) {
  Dl_info from, python;
  if (!dladdr(caller, &from))
    return false;
  bool stream_thread = strstr(from.dli_fname, "libstdc++") && !strcmp(call->name, "pthread_create");
  if (stream_thread || strstr(from.dli_fname, "libcuda.so"))
    return true;
  return !strncmp(call->name, "mmap", 4) && dladdr(allocator, &python) &&
         python.dli_fbase == from.dli_fbase;
}

static bool due(struct Call *call, void *caller) {
  if (!watching || exempt(call, caller))
    return false;
  long turn = call->count++;
  if (call != fault.call || turn < fault.skip || (turn > fault.skip && !fault.lasting))
    return false;
  fired++;
  return true;
}

/* Half, in whole pages where there are some, as O_DIRECT would have it. */
static long halved(long nbytes) {
  return nbytes >= 2 * PAGE_BYTES ? nbytes / 2 & -PAGE_BYTES : nbytes;
}

static long answer_of_hook(struct Call *call, void *caller, long first_argument) {
  Hook *function = hook;
  Dl_info from;
  if (!function || !dladdr(caller, &from) || !strstr(from.dli_fname, "/_core."))
    return 0;
  return function(call->name, first_argument);
}

static long capped(long nbytes, long cap) { return !cap ? halved(nbytes) : nbytes < cap ? nbytes : cap; }

static long shorten(struct Call *call, long cap, long a, long b, long c, long d, long e, long f) {
  if (!strstr(call->name, "readv") && !strstr(call->name, "writev"))
    return call->real(a, b, capped(c, cap), d, e, f);
  struct iovec first = *(struct iovec *)b;
  first.iov_len = capped(first.iov_len, cap);
  return call->real(a, (long)&first, 1, d, e, f);
}

static long make(struct Call *call, void *caller, long a, long b, long c, long d, long e, long f) {
  if (!call->real)
    call->real = dlsym(RTLD_NEXT, call->name);
  long code = answer_of_hook(call, caller, a);
  if (code < 0)
    return shorten(call, -code, a, b, c, d, e, f);
  if (!code && !due(call, caller))
    return call->real(a, b, c, d, e, f);
  if (!code && (code = fault.code) == SHORT_COUNT)
    return shorten(call, 0, a, b, c, d, e, f);
  if (!strcmp(call->name, "close")) /* Linux frees the descriptor whatever it reports. */
    call->real(a, b, c, d, e, f);
  if (!strncmp(call->name, "posix_", 6) || !strncmp(call->name, "pthread_", 8))
    return code;
  errno = code;
  return strstr(call->name, "opendir") || strstr(call->name, "readdir") ? 0 : -1;
}

#define WORDS long a, long b, long c, long d, long e, long f
#define CALL(name, number)                                                                         \
  long wrap_##name(WORDS) __asm__(#name);                                                          \
  long wrap_##name(WORDS) {                                                                        \
    return make(&calls[INDEX_##name], __builtin_return_address(0), a, b, c, d, e, f);              \
  }
#define ONLY_IN_LIBC
#include "calls.h"

long syscall(long number, WORDS) {
  static long (*real)(long, WORDS);
  if (!real)
    real = dlsym(RTLD_NEXT, "syscall");
  for (int i = 0; (watching || hook) && i < CALL_COUNT; i++)
    if (calls[i].number == number) {
      long code = answer_of_hook(&calls[i], __builtin_return_address(0), a);
      if (code > 0)
        return errno = code, -1;
      if (!due(&calls[i], __builtin_return_address(0)))
        break;
      if (fault.code == SHORT_COUNT) /* io_submit, which may take fewer than it is given */
        return real(number, a, (b + 1) / 2, c, d, e, f);
      errno = fault.code;
      return -1;
    }
  return real(number, a, b, c, d, e, f);
}
