/* The settings by which a test makes cuFile fall back or come up short. */
#include "library.h"

#include <err.h>

static atomic_long mode, cap, claim;
static enum SimCufileMode initial_mode;

static bool is_set(const char *variable) {
  const char *value = getenv(variable);
  return value && !strcmp(value, "1");
}

__attribute__((constructor)) static void read_initial_mode(void) {
  const char *name = getenv("SIMGPU_CUFILE_MODE");
  if (!name || !*name || !strcmp(name, "nvfs"))
    initial_mode = SIM_NVFS;
  else if (!strcmp(name, "p2p"))
    initial_mode = SIM_P2P;
  else if (!strcmp(name, "posix"))
    initial_mode = SIM_POSIX;
  else
    errx(2, "simgpu: SIMGPU_CUFILE_MODE must be nvfs, p2p or posix, not '%s'", name);
  simResetCufile();
}

bool claims_dma(void) { return claim; }
enum SimCufileMode current_mode(void) { return mode; }

size_t capped(size_t size) {
  size_t limit = cap;
  return limit && limit < size ? limit : size;
}

long simSetCufileMode(enum SimCufileMode next) { return atomic_exchange(&mode, next); }
long simSetClaimDma(long claimed) { return atomic_exchange(&claim, claimed); }
long simSetShortCounts(long max_bytes) { return atomic_exchange(&cap, max_bytes); }

void simResetCufile(void) {
  mode = initial_mode;
  cap = 0;
  claim = is_set("SIMGPU_CLAIM_DMA");
}
