// Batches of blocks, each in a file of its own, which is opened, moved, checked and closed.
//
// A file holds a block's bytes, a trailer, and the CRC32C of those two and of the file's name.
// docs/cache-format.md says what its seal means.
#pragma once

#include "channel.h"

#include <string>

namespace gds {

struct BlockFile {
  std::string name, trailer;
  std::span<const Part> parts; // where its bytes lie in the memory, in order
};

struct BlockBatch {
  std::string directory;
  std::vector<BlockFile> files;
  Views memory;
  Ring *ring; // of the GPU that the memory is on, or null for the host
  Direction direction;
  bool cufile;
  bool verify;   // even a sealed file is read against its checksum
  Access access; // for reading a long file
  std::uint64_t seal;
  std::size_t workers, staging_bytes;
};

// An errno or 0 for each file; EBADMSG for one that does not hold what it should. A file to write
// must exist. What goes wrong with the memory, the GPU or cuFile is thrown.
std::vector<int> move_blocks(Caller &caller, const BlockBatch &batch);

// Makes empty files, or throws.
void create_files(Caller &caller, const std::string &directory, std::span<const std::string> names);

// -1 for each that is missing.
std::vector<std::int64_t> file_sizes(Caller &caller, const std::string &directory,
                                     std::span<const std::string> names, std::size_t workers);

} // namespace gds
