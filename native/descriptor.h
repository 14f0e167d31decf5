// Descriptors that close themselves.
#pragma once

#include "caller.h"

#include <string>
#include <unistd.h>
#include <utility>

namespace gds {

// Closing one reports nothing, and Linux frees it whatever it says.
class Descriptor : Immovable {
public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  ~Descriptor() { reset(); }

  void reset(int fd = -1) {
    if (int old = std::exchange(fd_, fd); old >= 0)
      ::close(old);
  }
  int release() { return std::exchange(fd_, -1); }
  int get() const { return fd_; }

private:
  int fd_;
};

// Opening this gives a second descriptor of the same inode, whatever became of its path.
inline std::string link_of(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

} // namespace gds
