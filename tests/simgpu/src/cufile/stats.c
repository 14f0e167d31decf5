/* cuFile's statistics: counts and bytes. Times, rates and histograms stay zero. */
#include "library.h"

#include <signal.h>

#define ADD(counter, amount) __atomic_fetch_add(&(counter), (amount), __ATOMIC_RELAXED)

static CUfileStatsLevel3_t stats;
static CUfileStatsLevel1_t *const totals = &stats.detailed.basic;
static atomic_int level;
static atomic_bool started;

/* As cuFile 1.20 does. */
__attribute__((destructor)) static void crash_with_statistics_on(void) {
  if (started && level && totals->read_ops.ok + totals->write_ops.ok)
    raise(SIGSEGV);
}

static bool collecting(int needed_level) { return started && level >= needed_level; }

/* Where the transfers of one GPU in one direction are counted. */
struct Counters {
  uint64_t *bytes, *total, *unaligned, *errors, *by_mode[3];
};

static struct Counters counters_of(CUfilePerGpuStats_t *gpu, enum Direction direction) {
  if (direction == READ)
    return (struct Counters){&gpu->read_bytes,
                             &gpu->n_total_reads,
                             &gpu->n_unaligned_reads,
                             &gpu->n_reads_err,
                             {&gpu->n_nvfs_reads, &gpu->n_p2p_reads, &gpu->n_posix_reads}};
  return (struct Counters){&gpu->writes_bytes,
                           &gpu->n_total_writes,
                           &gpu->n_unaligned_writes,
                           &gpu->n_writes_err,
                           {&gpu->n_nvfs_writes, &gpu->n_p2p_writes, &gpu->n_posix_writes}};
}

static void count_outcome(CUfileOpCounter_t *counter, bool succeeded) {
  if (collecting(1))
    ADD(*(succeeded ? &counter->ok : &counter->err), 1);
}

void count_registration(bool succeeded) { count_outcome(&totals->hdl_register_ops, succeeded); }
void count_deregistration(void) { count_outcome(&totals->hdl_deregister_ops, true); }

void count_transfer(enum Direction direction, CUdeviceptr address, size_t size, off_t file_offset,
                    ssize_t result) {
  count_outcome(direction == READ ? &totals->read_ops : &totals->write_ops, result >= 0);
  if (collecting(1) && result > 0)
    ADD(*(direction == READ ? &totals->read_bytes : &totals->write_bytes), result);

  int device = collecting(3) ? simDeviceOf(address) : -1;
  if (device < 0)
    return;
  struct Counters gpu = counters_of(&stats.per_gpu_stats[device], direction);
  if (result < 0) {
    ADD(*gpu.errors, 1);
    return;
  }
  ADD(*gpu.bytes, result);
  ADD(*gpu.total, 1);
  ADD(*gpu.by_mode[current_mode()], 1);
  ADD(*gpu.unaligned, (address | size | file_offset) % 4096 != 0);
}

CUfileError_t cuFileSetStatsLevel(int next) {
  ENTER();
  if (next < 0 || next > 3)
    return status(CU_FILE_INVALID_VALUE);
  level = next;
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileGetStatsLevel(int *out) {
  ENTER();
  if (!out)
    return status(CU_FILE_INVALID_VALUE);
  *out = level;
  return status(CU_FILE_SUCCESS);
}

static CUfileError_t set_started(bool next) {
  if (!driver_is_open())
    return status(CU_FILE_DRIVER_NOT_INITIALIZED);
  if (next && !level)
    return status(CU_FILE_INTERNAL_ERROR);
  if (!(started = next)) {
    level = 0;
    memset(&stats, 0, sizeof stats);
  }
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileStatsStart(void) {
  ENTER();
  return set_started(true);
}

CUfileError_t cuFileStatsStop(void) {
  ENTER();
  return set_started(false);
}

CUfileError_t cuFileStatsReset(void) {
  ENTER();
  if (!driver_is_open())
    return status(CU_FILE_DRIVER_NOT_INITIALIZED);
  memset(&stats, 0, sizeof stats);
  return status(CU_FILE_SUCCESS);
}

/* Each level's structure begins with that of the level below. */
static CUfileError_t report(void *out, size_t size, int needed_level) {
  if (!out || !collecting(needed_level))
    return status(CU_FILE_INVALID_VALUE);
  CUfileStatsLevel3_t snapshot = stats;
  while (simDeviceUuid(snapshot.num_gpus, snapshot.per_gpu_stats[snapshot.num_gpus].uuid))
    snapshot.num_gpus++;
  memcpy(out, &snapshot, size);
  return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileGetStatsL1(CUfileStatsLevel1_t *out) {
  ENTER();
  return report(out, sizeof *out, 1);
}

CUfileError_t cuFileGetStatsL2(CUfileStatsLevel2_t *out) {
  ENTER();
  return report(out, sizeof *out, 2);
}

CUfileError_t cuFileGetStatsL3(CUfileStatsLevel3_t *out) {
  ENTER();
  return report(out, sizeof *out, 3);
}
