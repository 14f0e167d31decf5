#include "file.h"

#include "failure.h"
#include "pages.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <utility>

namespace gds {
namespace {

struct stat status_of(int fd) {
  struct stat status{};
  checked([&] { return fstat(fd, &status); });
  return status;
}

bool is_resident(std::byte *mapping, std::uint64_t offset) {
  unsigned char state = 0;
  return mincore(mapping + page_floor(offset), 1, &state) != 0 || state & 1;
}

long blocks_fetched() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

} // namespace

int open_to_read(int directory, const char *path) {
  return checked([&] { return openat(directory, path, File::kFlags); });
}

File::File(int fd, bool prompt) : fd_(fd), prompt_(prompt) {
  refresh();
  if (S_ISDIR(status_.st_mode))
    throw Failure(Cause::system, EISDIR);
  if (!S_ISREG(status_.st_mode))
    throw Failure(Cause::irregular);
  char byte = 0;
  if (!size() && checked([&] { return pread(fd, &byte, 1, 0); }) && !status_of(fd).st_size)
    throw Failure(Cause::sizeless);
}

void File::close() {
  if (mapping_)
    munmap(std::exchange(mapping_, nullptr), mapped_bytes_);
  registration_.close();
  fd_.reset();
}

void File::refresh() { status_ = status_of(fd()); }

void File::verify() {
  struct stat now = status_of(fd());
  if (!now.st_nlink) // Closing it may free its blocks.
    prompt_ = false;
  if (invalid_ || now.st_size != status_.st_size || now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec)
    throw Failure(Cause::modified);
}

// `mincore` has no side effect and sees through overlayfs, but calls every page cached unless the
// user owns the file or may write it. A page far past the end gives that away.
bool File::can_look() {
  constexpr std::size_t kBeyondBytes = 1 << 30;
  std::call_once(mapped_, [&] {
    mapped_bytes_ = size() + kBeyondBytes;
    void *mapped = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_SHARED, fd(), 0);
    if (mapped == MAP_FAILED)
      return;
    if (is_resident(static_cast<std::byte *>(mapped), mapped_bytes_ - 1))
      munmap(mapped, mapped_bytes_);
    else
      mapping_ = static_cast<std::byte *>(mapped);
  });
  return mapping_;
}

bool File::holds(std::uint64_t offset) {
  if (can_look())
    return is_resident(mapping_, offset);
  char byte = 0;
  iovec into{&byte, 1};
  if (preadv2(fd(), &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) >= 0)
    return true;
  if (errno == EAGAIN)
    return false;
  // overlayfs and NFS have no such read. There a miss shows in what a plain one fetches.
  long before = blocks_fetched();
  return pread(fd(), &byte, 1, static_cast<off_t>(offset)) < 0 || blocks_fetched() == before;
}

bool File::holds_all(std::span<const Part> parts) {
  constexpr std::size_t kMostSamples = 16, kSampledBytes = 1 << 20, kPhases = 1021;
  if (parts.empty())
    return true;
  std::size_t samples = parts.size();
  for (const Part &part : parts.first(std::min(parts.size(), kMostSamples)))
    samples += part.nbytes / kSampledBytes - (part.nbytes >= kSampledBytes);
  samples = std::clamp<std::size_t>(samples, 2, kMostSamples);
  // A miss by RWF_NOWAIT fetches the page, so the next look must be at others.
  double phase = double(Clock::now().time_since_epoch().count() % kPhases) / kPhases;
  for (std::size_t i = 0; i < samples; i++) {
    double where = (double(i) + phase) / double(samples) * double(parts.size());
    auto index = std::size_t(where);
    const Part &part = parts[index];
    if (!holds(part.offset + std::uint64_t((where - double(index)) * double(part.nbytes))))
      return false;
  }
  return true;
}

} // namespace gds
