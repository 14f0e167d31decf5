#include "pinned.h"

#include "pages.h"

namespace gds {

Pinned::Pinned(Context context, std::size_t nbytes, int numa_node)
    : context_(context), address_(map_pages(page_ceil(nbytes), numa_node)),
      nbytes_(page_ceil(nbytes)), process_(getpid()) {
  try {
    Current current(context);
    require(driver().pin(address_, nbytes_, Driver::kPinnedForAllContexts), Cause::pinning);
  } catch (...) {
    unmap_pages(address_, nbytes_);
    throw;
  }
}

Pinned::~Pinned() {
  if (process_ != getpid())
    return;
  // Pages that stay registered must stay mapped, or the driver would take others for them.
  if (undo_in(context_, [&] { return driver().unpin(address_); }))
    unmap_pages(address_, nbytes_);
}

bool is_pinned(const Views &views, std::uint64_t position, std::uint64_t nbytes) {
  bool pinned = true;
  views.each(position, nbytes, [&](std::byte *address, std::size_t share) {
    int names[] = {Driver::kMemoryType, Driver::kRangeStart, Driver::kRangeSize}, type = 0;
    std::uintptr_t start = 0;
    std::size_t size = 0;
    void *answers[] = {&type, &start, &size};
    pinned = pinned && !driver().describe(3, names, answers, address) &&
             type == Driver::kHostMemory && start <= number(address) &&
             number(address) + share <= start + size;
  });
  return pinned;
}

} // namespace gds
