#include "small_files.h"

#include "failure.h"
#include "io.h"
#include "pages.h"
#include "team.h"

#include <sys/mman.h>

namespace gds {
namespace {

constexpr std::size_t kPagedFromBytes = 64 << 10;
constexpr int kPopulateWrite = 23; // Before Linux 5.14 it is refused, which does no harm.

// As the library's other arrays: all but small ones begin on a page.
Contents allocate(std::size_t nbytes) {
  void *bytes = nbytes < kPagedFromBytes ? std::malloc(nbytes + !nbytes)
                                         : std::aligned_alloc(kPageBytes, page_ceil(nbytes));
  if (!bytes)
    throw std::bad_alloc();
  // One call is quicker than a fault for each page. Memory that is used again needs neither.
  unsigned char resident = 1;
  if (nbytes >= kPagedFromBytes &&
      mincore(static_cast<std::byte *>(bytes) + page_floor(nbytes / 2), 1, &resident) == 0 &&
      !(resident & 1))
    madvise(bytes, nbytes, kPopulateWrite);
  return {{static_cast<std::byte *>(bytes), {}}, nbytes};
}

} // namespace

Contents read_small(Caller &caller, File &file, std::uint64_t offset,
                    std::optional<std::uint64_t> size, std::size_t most_bytes) {
  if (offset > file.size())
    return {};
  std::uint64_t nbytes = size.value_or(file.size() - offset);
  if (nbytes > std::min(most_bytes, file.size() - offset))
    return {};
  Contents contents = allocate(nbytes);
  Chunk whole{offset, contents.bytes.get(), nbytes};
  if (caller.has_let_go() || nbytes > kBriefBytes || !read_if_cached(file.fd(), whole)) {
    caller.release_gil();
    read_chunks(file.fd(), {&whole, 1}, file.size());
  }
  file.verify();
  return contents;
}

std::vector<Contents> read_small_files(Caller &caller, const std::string &directory,
                                       std::span<const std::string> names, std::size_t most_bytes,
                                       std::size_t workers) {
  caller.release_gil();
  std::vector<Contents> found(names.size());
  Descriptor root(open(directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  std::atomic<std::size_t> drawn = 0;
  parallel_for(caller, std::min(workers, names.size()), [&](Caller &worker) {
    for (std::size_t i = 0; worker.check(), (i = drawn++) < names.size();) {
      try {
        File file(open_to_read(root.get(), names[i].c_str()), false);
        found[i] = read_small(worker, file, 0, std::nullopt, most_bytes);
      } catch (const Failure &) {
        continue; // Python reads it by itself, and so gets the error in its usual form.
      }
    }
  });
  return found;
}

} // namespace gds
