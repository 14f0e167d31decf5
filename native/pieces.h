// Cuts a transfer into pieces, as its workers ask for them.
#pragma once

#include "channel.h"

#include <deque>

namespace gds {

// A stretch of one long part, or several short parts of one extent.
struct Piece {
  Channel *channel = nullptr;
  std::vector<Part> parts;
};

class Pieces : Immovable {
public:
  // `most_bytes` is a multiple of a page. Fewer than `least_parts` do not pay for a thread.
  Pieces(std::deque<Channel> &channels, std::size_t most_bytes, std::size_t workers,
         std::uint64_t least_parts = 32);

  std::uint64_t total_bytes() const { return total_bytes_; }
  // A piece fits into this many bytes, and a lone part does even at its own offset within a page.
  std::size_t piece_bytes() const { return piece_bytes_; }
  // How many workers the pieces can occupy.
  std::size_t workers() const { return workers_; }

  // False once there are no more.
  bool next(Piece &piece);
  bool exhausted();

private:
  void skip_finished();

  std::deque<Channel> &channels_;
  std::uint64_t total_bytes_ = 0;
  std::size_t piece_bytes_, piece_parts_, workers_;
  std::mutex mutex_;
  std::size_t channel_ = 0, part_ = 0;
  std::uint64_t done_bytes_ = 0; // of that part
};

} // namespace gds
