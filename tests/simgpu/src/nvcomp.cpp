// A double of nvCOMP's batched decompression, over the host's liblz4, libzstd and zlib. It is
// compiled against NVIDIA's headers, and does the worst that they allow.
#include "sim.h"

#include <dlfcn.h>
#include <nvcomp.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

namespace {

constexpr long kDamaged = -1, kTooLarge = -2;
std::atomic<long> undefined_chunks;
std::atomic<bool> miscompute;

// The three libraries come with every Linux that has a package manager. Their headers do not.
template <class Result, class... Arguments>
Result host(const char *library, const char *name, Arguments... arguments) {
  void *handle = dlopen(library, RTLD_NOW);
  void *function = handle ? dlsym(handle, name) : nullptr;
  if (!function) {
    fprintf(stderr, "simgpu: nvCOMP's double needs %s\n", library);
    abort();
  }
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

long lz4(const void *source, size_t size, void *target, size_t room) {
  int made = host<int>("liblz4.so.1", "LZ4_decompress_safe", source, target, int(size), int(room));
  return made < 0 ? kDamaged : made;
}

long zstd(const void *source, size_t size, void *target, size_t room) {
  long made = host<long>("libzstd.so.1", "ZSTD_decompress", target, room, source, size);
  return made == -70 ? kTooLarge : made < 0 ? kDamaged : made;
}

long deflate(const void *source, size_t size, void *target, size_t room) {
  struct Side {
    const void *next;
    unsigned available;
    unsigned long total;
  };
  struct {
    Side in, out;
    void *others[8];
  } stream{{source, unsigned(size)}, {target, unsigned(room)}};
  constexpr int kRaw = -15, kFinish = 4, kEnded = 1, kStuck = -5;
  host<int>("libz.so.1", "inflateInit2_", &stream, kRaw, "1", int(sizeof stream));
  int code = host<int>("libz.so.1", "inflate", &stream, kFinish);
  host<int>("libz.so.1", "inflateEnd", &stream);
  if (code == kEnded)
    return stream.out.total;
  return code == kStuck && stream.in.available ? kTooLarge : kDamaged;
}

struct Codec {
  long (*decode)(const void *, size_t, void *, size_t);
  nvcompAlignmentRequirements_t alignments; // as the real library gives them
  size_t temp_per_byte, max_chunk_bytes;
  bool reports_damage;
};

const Codec kLZ4{lz4, {1, 1, 1}, 0, nvcompLZ4DecompressionMaxAllowedChunkSize, true};
const Codec kZstd{zstd, {1, 1, 8}, 3, nvcompZstdDecompressionMaxAllowedChunkSize, false};
const Codec kDeflate{deflate, {4, 1, 1}, 0, nvcompDeflateDecompressionMaxAllowedChunkSize, false};

struct Batch {
  const Codec &codec;
  const void *const *sources;
  const size_t *sizes, *rooms;
  size_t *made, count;
  void *temp;
  size_t temp_bytes;
  void *const *targets;
  nvcompStatus_t *statuses;
  bool reports_damage;
  CUdevice device;

  // Null unless all of it is aligned memory of this device.
  template <class T> T *view(T *pointer, size_t size, size_t alignment) const {
    auto address = reinterpret_cast<CUdeviceptr>(pointer);
    if (!size || address % alignment || simDeviceOf(address) != device)
      return nullptr;
    return static_cast<T *>(simHostView(address, size));
  }
  template <class T> T *array(T *pointer) const {
    return view(pointer, count * sizeof(T), alignof(T));
  }

  // False for what would be a stray access on a GPU.
  bool run() const {
    if (!array(sources) || !array(sizes) || !array(rooms) || !array(made) || !array(targets) ||
        !array(statuses))
      return false;
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
      total += array(rooms)[i];
    if (codec.temp_per_byte) {
      void *space = view(temp, temp_bytes, codec.alignments.temp);
      if (!space || temp_bytes < total * codec.temp_per_byte)
        return false;
      memset(space, 0xA5, temp_bytes);
    }
    for (size_t i = count; i--;) {
      size_t size = array(sizes)[i], room = array(rooms)[i];
      const void *source = view(array(sources)[i], size, codec.alignments.input);
      void *target = view(array(targets)[i], room, codec.alignments.output);
      if (!source || !target || std::max(size, room) > codec.max_chunk_bytes)
        return false;
      long result = codec.decode(source, size, target, room);
      if (result < 0)
        memset(target, 0xA5, room);
      if (result == kDamaged && !reports_damage) {
        undefined_chunks++;
        result = room;
      }
      if (miscompute && result > 0)
        static_cast<char *>(target)[result / 2] ^= 1;
      array(made)[i] = result < 0 ? room : result;
      array(statuses)[i] = result < 0 ? nvcompErrorCannotDecompress : nvcompSuccess;
    }
    return true;
  }
};

template <class Options> bool is_valid(const Options &options) {
  return std::all_of(std::begin(options.reserved), std::end(options.reserved),
                     [](char byte) { return !byte; });
}

// The arrays are read when the stream gets there.
nvcompStatus_t submit(Batch batch, cudaStream_t stream) {
  CUcontext current, owner;
  if (cuCtxGetCurrent(&current) || cuStreamGetCtx(stream, &owner) || current != owner ||
      cuCtxGetDevice(&batch.device))
    return nvcompErrorCudaError;
  struct Queued {
    Batch batch;
    CUcontext context;
  };
  auto run = [](void *argument) {
    auto *queued = static_cast<Queued *>(argument);
    if (!queued->batch.run())
      simFault(queued->context, CUDA_ERROR_ILLEGAL_ADDRESS);
    delete queued;
  };
  auto *queued = new Queued{batch, current};
  if (!cuLaunchHostFunc(stream, run, queued))
    return nvcompSuccess;
  delete queued;
  return nvcompErrorCudaError;
}

} // namespace

#define ENTER()                                                                                    \
  if (int injected = simCall(__func__))                                                            \
    return static_cast<nvcompStatus_t>(injected);                                                  \
  if (!is_valid(options))                                                                          \
  return nvcompErrorInvalidValue

// Any back end but CUDA's may be the hardware engine, which reports no damage.
#define DEFINE(Name)                                                                               \
  nvcompStatus_t nvcompBatched##Name##DecompressGetRequiredAlignments(                             \
      nvcompBatched##Name##DecompressOpts_t options, nvcompAlignmentRequirements_t *alignments) {  \
    ENTER();                                                                                       \
    *alignments = k##Name.alignments;                                                              \
    return nvcompSuccess;                                                                          \
  }                                                                                                \
  nvcompStatus_t nvcompBatched##Name##DecompressGetTempSize(                                       \
      size_t, size_t largest, nvcompBatched##Name##DecompressOpts_t options, size_t *temp_bytes,   \
      size_t total, cudaStream_t) {                                                                \
    ENTER();                                                                                       \
    *temp_bytes = total * k##Name.temp_per_byte;                                                   \
    return largest > k##Name.max_chunk_bytes ? nvcompErrorChunkSizeTooLarge : nvcompSuccess;       \
  }                                                                                                \
  nvcompStatus_t nvcompBatched##Name##DecompressAsync(                                             \
      const void *const *sources, const size_t *sizes, const size_t *rooms, size_t *made,          \
      size_t count, void *const temp, size_t temp_bytes, void *const *targets,                     \
      nvcompBatched##Name##DecompressOpts_t options, nvcompStatus_t *statuses,                     \
      cudaStream_t stream) {                                                                       \
    ENTER();                                                                                       \
    bool reports = k##Name.reports_damage && options.backend == NVCOMP_DECOMPRESS_BACKEND_CUDA;    \
    return submit(                                                                                 \
        {k##Name, sources, sizes, rooms, made, count, temp, temp_bytes, targets, statuses,         \
         reports},                                                                                 \
        stream);                                                                                   \
  }

DEFINE(LZ4)
DEFINE(Zstd)
DEFINE(Deflate)

long simUndefinedChunks() { return undefined_chunks; }
long simSetMiscompute(long wrong) { return miscompute.exchange(wrong); }
