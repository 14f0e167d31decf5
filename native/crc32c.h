// CRC32C, by the processor's instructions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace gds {

// Goes on from the checksum of the bytes before these, which is 0 for none.
std::uint32_t crc32c(std::uint32_t before, std::span<const std::byte> bytes);

// What a piece adds, by XOR, to the checksum of a whole in which so many bytes follow it.
std::uint32_t crc32c_share(std::uint32_t piece, std::uint64_t later_bytes);

} // namespace gds
