// CRC32C, as buckets take it for an upload.
#pragma once

#include "crc32c.h"
#include "remote_staging.h"

namespace gds::remote {

// One for each memory, on up to `workers` threads.
std::vector<std::uint32_t> checksums(Caller &caller, std::span<const Memory> memories,
                                     std::size_t workers);

} // namespace gds::remote
