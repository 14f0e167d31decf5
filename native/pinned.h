// Host memory that a GPU can copy by itself.
#pragma once

#include "streams.h"
#include "views.h"

namespace gds {

// New pages, on a NUMA node unless that is negative. A forked child does not have them.
class Pinned : Immovable {
public:
  Pinned(Context context, std::size_t nbytes, int numa_node);
  ~Pinned();

  std::byte *address() const { return address_; }

private:
  Context context_;
  std::byte *address_;
  std::size_t nbytes_;
  pid_t process_;
};

// Whether this much of the views is pinned, by anyone. A context must be current.
bool is_pinned(const Views &views, std::uint64_t position, std::uint64_t nbytes);

} // namespace gds
