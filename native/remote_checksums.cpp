#include "remote_checksums.h"

#include <cstring>
#include <optional>

#ifdef __x86_64__
#include <nmmintrin.h>
#else
#include <arm_acle.h>
#endif

namespace gds::remote {
namespace {

// Every processor that NumPy 2 or CUDA runs on has these instructions.
#ifdef __x86_64__
#define GDS_USES_CRC [[gnu::target("sse4.2")]]
GDS_USES_CRC std::uint32_t add_word(std::uint32_t crc, std::uint64_t word) {
  return _mm_crc32_u64(crc, word);
}
GDS_USES_CRC std::uint32_t add_byte(std::uint32_t crc, std::uint8_t byte) {
  return _mm_crc32_u8(crc, byte);
}
#else
#define GDS_USES_CRC [[gnu::target("+crc")]]
GDS_USES_CRC std::uint32_t add_word(std::uint32_t crc, std::uint64_t word) {
  return __crc32cd(crc, word);
}
GDS_USES_CRC std::uint32_t add_byte(std::uint32_t crc, std::uint8_t byte) {
  return __crc32cb(crc, byte);
}
#endif

GDS_USES_CRC std::uint32_t add_bytes(std::uint32_t crc, std::span<const std::byte> bytes) {
  for (std::uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    crc = add_word(crc, word);
  }
  for (std::byte byte : bytes)
    crc = add_byte(crc, std::uint8_t(byte));
  return crc;
}

std::uint32_t checksum(Caller &caller, const Memory &memory) {
  constexpr std::uint64_t kStepBytes = 2 << 20;
  std::uint64_t nbytes = memory.views.nbytes();
  std::uint32_t crc = 0;
  std::optional<Lanes> lane;
  if (memory.ring && nbytes)
    lane.emplace(
        caller, *memory.ring,
        Lanes::Use{Direction::write, std::min(kStepBytes, nbytes), nbytes, memory.staging_bytes});
  for (std::uint64_t position = 0; position < nbytes; position += kStepBytes) {
    caller.check();
    Part step{position, 0, std::min(kStepBytes, nbytes - position)};
    auto add = [&](std::byte *address, std::size_t share) { crc = crc32c(crc, {address, share}); };
    if (lane) {
      lane->copy(0, lane->wait(0), {&step, 1}, memory.views);
      add(lane->wait(0), step.nbytes);
    } else {
      memory.views.each(position, step.nbytes, add);
    }
  }
  return crc;
}

} // namespace

std::uint32_t crc32c(std::uint32_t before, std::span<const std::byte> bytes) {
  return ~add_bytes(~before, bytes);
}

std::vector<std::uint32_t> checksums(Caller &caller, std::span<const Memory> memories,
                                     std::size_t workers) {
  std::vector<std::uint32_t> found(memories.size());
  std::atomic<std::size_t> next = 0;
  if (std::ranges::any_of(memories, [](auto &one) { return one.views.nbytes() > kBriefBytes; }))
    caller.release_gil();
  parallel_for(caller, std::min(workers, memories.size()), [&](Caller &worker) {
    for (std::size_t index = next++; index < memories.size(); index = next++)
      found[index] = checksum(worker, memories[index]);
  });
  return found;
}

} // namespace gds::remote
