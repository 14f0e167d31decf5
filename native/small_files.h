// Files that are opened, read, verified and closed in one call, into memory of their own.
#pragma once

#include "file.h"

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>

namespace gds {

struct Contents {
  struct Free {
    void operator()(std::byte *bytes) const { std::free(bytes); }
  };
  std::unique_ptr<std::byte, Free> bytes; // null if the file was not read
  std::size_t nbytes = 0;
};

// A range of the file, to its end if it has no size. Nothing if that is longer than `most_bytes`,
// or does not lie within the file.
Contents read_small(Caller &caller, File &file, std::uint64_t offset,
                    std::optional<std::uint64_t> size, std::size_t most_bytes);

// Whole files below a directory. Nothing for one that is too long, or fails in any way.
std::vector<Contents> read_small_files(Caller &caller, const std::string &directory,
                                       std::span<const std::string> names, std::size_t most_bytes,
                                       std::size_t workers);

} // namespace gds
