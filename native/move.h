// The three routes.
#pragma once

#include "channel.h"

namespace gds {

struct Transfer {
  std::span<const Extent> extents;
  const Views &memory;
  Ring *ring; // of the GPU that the memory is on, or null for the host
  Direction direction;
  std::size_t workers, piece_bytes, staging_bytes;
};

// Returns once nothing is in flight, with the errno of a refusal of O_DIRECT, or 0.
int move(Caller &caller, const Transfer &transfer);

// The same for extents that have a registration, and memory on the GPU of `context`.
void move_by_cufile(Caller &caller, const Transfer &transfer, Context context);

} // namespace gds
