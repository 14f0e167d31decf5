// One version of a local file, and what the page cache holds of it.
#pragma once

#include "cufile.h"
#include "views.h"

#include <atomic>
#include <fcntl.h>
#include <mutex>
#include <span>
#include <sys/stat.h>

namespace gds {

int open_to_read(int directory, const char *path);

// A regular file, open for reading. A file that replaces it does not show.
class File : Immovable {
public:
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  static constexpr int kFlags = O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;

  // It takes over the descriptor.
  File(int fd, bool prompt);
  ~File() { close(); }

  void close();
  int fd() const { return fd_.get(); }
  const struct stat &status() const { return status_; }
  std::uint64_t size() const { return status_.st_size; }

  // Takes the file as it is now for the version.
  void refresh();
  // Throws if it has been modified in place, or `invalidate` was called.
  void verify();
  void invalidate() { invalid_ = true; }

  // Whether calls that move no bytes return without waiting for a server or a disk.
  bool prompt() const { return prompt_; }

  Registration &registration() { return registration_; }

  // Whether the byte is cached.
  bool holds(std::uint64_t offset);
  // Whether evenly spread samples of the parts are all cached. A short read takes few.
  bool holds_all(std::span<const Part> parts);
  // Whether `holds` leaves the cache as it is. If not, a miss fetches the page.
  bool can_look();

private:
  Descriptor fd_;
  Registration registration_;
  struct stat status_{};
  std::atomic<bool> prompt_, invalid_ = false;
  std::once_flag mapped_;
  std::byte *mapping_ = nullptr;
  std::size_t mapped_bytes_ = 0;
};

} // namespace gds
