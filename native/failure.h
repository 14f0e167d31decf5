// What goes wrong, as codes. gds_store/core.py turns them into the library's errors.
#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>

namespace gds {

enum class Cause : std::uint8_t {
  system,    // `code` is an errno
  irregular, // a pipe, a socket or a device
  sizeless,  // a file that has bytes, but claims a size of 0
  shrank,
  modified,
  cuda,      // `code` is a CUresult
  pinning,   // likewise
  captured,  // the stream to wait for is being captured into a graph
  curl,      // `code` is a CURLcode
  cufile,    // `code` is an errno or a CUfileOpError, and `name` what cuFile could not do
  nameless,  // cuFile needs the name of a file that has lost it
  inherited, // by a forked child, while the requests are the parent's
  stopped,   // by Ctrl-C, a cancellation, or another worker's failure
};

struct Failure : std::exception {
  explicit Failure(Cause cause, int code = 0, const char *name = "")
      : cause(cause), code(code), name(name) {}

  // A library's own, static words for the code.
  const char *what() const noexcept override { return name; }

  Cause cause;
  int code;
  const char *name;
};

// Makes a system call, again if a signal interrupts it.
template <class Call> auto checked(Call call) {
  for (;;) {
    if (auto result = call(); result >= 0)
      return result;
    if (errno != EINTR)
      throw Failure(Cause::system, errno);
  }
}

} // namespace gds
