#include "remote_checksums.h"

#include <optional>

namespace gds::remote {
namespace {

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
