// The storage's side of a transfer: a file, buffered, direct or by cuFile, or host memory.
#pragma once

#include "file.h"
#include "ring.h"

namespace gds {

enum class Access : std::uint8_t {
  buffered,
  direct,
  direct_unless_cached, // for each long piece by itself
};

// Where some parts lie: in `memory`, or else in the file `fd`.
struct Extent {
  std::span<const Part> parts;
  const Views *memory = nullptr;
  int fd = -1;
  File *file = nullptr;                 // to read
  Registration *registration = nullptr; // to go by cuFile
  Access access = Access::buffered;
  // A failure to read it invalidates the file, and lets the transfer go on.
  bool expendable = false;
};

// An extent for the length of one transfer. Workers use it at once.
class Channel : Immovable {
public:
  Channel(const Extent &extent, Direction direction, std::size_t staging_bytes);

  const Extent &extent() const { return extent_; }
  bool is_direct() const { return direct_.get() >= 0 && !refusal_; }
  // The errno with which O_DIRECT was refused, or 0. The transfer went on without it.
  int refusal() const { return refusal_; }

  // With O_DIRECT the chunks together are no larger than a slot.
  void move(Caller &caller, std::span<const Chunk> chunks);

private:
  void move_file(Caller &caller, std::span<const Chunk> chunks);
  void read_direct(Caller &caller, std::span<const Chunk> chunks);
  void read_staged(Caller &caller, std::vector<Chunk> chunks);
  void write_direct(Caller &caller, std::span<const Chunk> chunks);

  const Extent &extent_;
  Direction direction_;
  std::size_t staging_bytes_;
  Descriptor direct_;
  std::atomic<int> refusal_ = 0;
};

std::size_t stages_taken();

} // namespace gds
