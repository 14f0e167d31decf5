/* Preloaded. Shows NVIDIA's cuFile the two system files without which it hangs or refuses. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static const char *redirected(const char *path) {
  static const char drives[] = "/run/udev/data/b";
  if (path && !strcmp(path, "/proc/modules"))
    return MACHINE "/proc/modules";
  if (path && !strncmp(path, drives, sizeof drives - 1))
    return MACHINE "/run/udev/data/b259:0";
  return path;
}

#define REDIRECT(name)                                                                             \
  FILE *name(const char *path, const char *mode) {                                                 \
    return ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(redirected(path), mode);                  \
  }
REDIRECT(fopen)
REDIRECT(fopen64)
