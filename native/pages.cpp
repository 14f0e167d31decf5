#include "pages.h"

#include <linux/mempolicy.h>
#include <new>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <vector>

namespace gds {

std::byte *map_pages(std::size_t nbytes, int node) {
  constexpr std::size_t kHugeBytes = 2 << 20;
  void *mapped = mmap(nullptr, nbytes + kHugeBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    throw std::bad_alloc();
  std::size_t skip = -number(mapped) % kHugeBytes;
  std::byte *start = static_cast<std::byte *>(mapped) + skip;
  munmap(mapped, skip);
  munmap(start + nbytes, kHugeBytes - skip);
  // All three are advice, which containers often refuse.
  madvise(start, nbytes, MADV_HUGEPAGE);
  madvise(start, nbytes, MADV_DONTFORK);
  if (node >= 0) {
    std::vector<std::uint64_t> mask(node / 64 + 1);
    mask.back() = std::uint64_t{1} << node % 64;
    syscall(SYS_mbind, start, nbytes, MPOL_PREFERRED, mask.data(), node + 2, 0);
  }
  return start;
}

void unmap_pages(std::byte *start, std::size_t nbytes) { munmap(start, nbytes); }

} // namespace gds
