// CRC32C, as buckets take it for an upload.
#pragma once

#include "remote_staging.h"

namespace gds::remote {

// Goes on from the checksum of the bytes before these, which is 0 for none.
std::uint32_t crc32c(std::uint32_t before, std::span<const std::byte> bytes);

// One for each memory, on up to `workers` threads.
std::vector<std::uint32_t> checksums(Caller &caller, std::span<const Memory> memories,
                                     std::size_t workers);

} // namespace gds::remote
