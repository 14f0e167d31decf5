// The memory of a transfer, and which bytes go where.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace gds {

// A range of a file or of some memory, and its position in the memory of the transfer.
// Python hands these over as the rows of an array.
struct Part {
  std::uint64_t position, offset, nbytes;
};

// A range of a file, and the host memory for it.
struct Chunk {
  std::uint64_t offset;
  std::byte *address;
  std::size_t nbytes;

  std::uint64_t end() const { return offset + nbytes; }
};

// Stretches of host memory, or of device memory, that count as one run of bytes.
class Views {
public:
  void add(std::byte *address, std::size_t nbytes) {
    if (nbytes) {
      ends_.push_back(this->nbytes() + nbytes);
      addresses_.push_back(address);
    }
  }

  std::size_t count() const { return ends_.size(); }
  std::uint64_t nbytes() const { return ends_.empty() ? 0 : ends_.back(); }

  // Calls `visit(address, nbytes)` for each stretch that holds a share of these bytes, in order.
  template <class Visit>
  void each(std::uint64_t position, std::uint64_t nbytes, Visit visit) const {
    if (position > this->nbytes() || nbytes > this->nbytes() - position)
      throw std::out_of_range("a part lies outside its memory");
    std::size_t index = std::ranges::upper_bound(ends_, position) - ends_.begin();
    for (; nbytes; index++) {
      std::uint64_t start = index ? ends_[index - 1] : 0;
      std::uint64_t share = std::min(nbytes, ends_[index] - position);
      visit(addresses_[index] + (position - start), share);
      position += share, nbytes -= share;
    }
  }

private:
  std::vector<std::byte *> addresses_;
  std::vector<std::uint64_t> ends_;
};

} // namespace gds
