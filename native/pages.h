// Whole pages, which O_DIRECT and DMA want.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unistd.h>

namespace gds {

// Offsets, sizes and addresses at multiples of this suit O_DIRECT on any disk.
inline const std::size_t kPageBytes = getpagesize();
// The largest piece that can be staged for O_DIRECT, and the least size of a ring's slots.
constexpr std::size_t kSlotBytes = 4 << 20;

inline std::uint64_t within_page(std::uint64_t at) { return at & (kPageBytes - 1); }
inline std::uint64_t page_floor(std::uint64_t at) { return at - within_page(at); }
inline std::uint64_t page_ceil(std::uint64_t at) { return page_floor(at + kPageBytes - 1); }
inline std::uintptr_t number(const void *address) {
  return reinterpret_cast<std::uintptr_t>(address);
}

// Memory for DMA: in huge pages, on a NUMA node unless that is negative, and not for children.
std::byte *map_pages(std::size_t nbytes, int node = -1);
void unmap_pages(std::byte *start, std::size_t nbytes);

} // namespace gds
