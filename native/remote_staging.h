// The way between a loop's sockets and a GPU.
#pragma once

#include "ring.h"

#include <exception>
#include <memory>

namespace gds::remote {

// Memory of a transfer, on the host or on the GPU of a ring.
struct Memory {
  Views views;
  Ring *ring = nullptr;
  std::size_t staging_bytes = 0;
};

// All the requests of one loop pack what arrives into the same two lanes, so the pinned memory does
// not grow with their number. The lanes are held only while bytes keep coming.
class Staging : Immovable {
public:
  // The bytes are in place after the next `drain`. If they are not, `failure` is set.
  void write(const Memory &memory, std::uint64_t position, std::span<const std::byte> bytes,
             std::exception_ptr &failure);
  void read(const Memory &memory, std::uint64_t position, std::span<std::byte> out);
  void drain() noexcept;

  bool holds_lanes() const { return bool(lanes_); }
  bool is_in_demand() const { return lanes_ && lanes_->in_demand(); }

private:
  // A loop has no GIL to give up, and its waits are for copies that end soon.
  struct Unchecked final : Caller {
    void release_gil() override {}
    bool has_let_go() const override { return true; }
    void check() override {}
  };
  struct Run {
    const Views *views;
    std::uint64_t position, nbytes;
  };

  void send_lane();
  void release(const std::exception_ptr &failure) noexcept;

  Unchecked caller_;
  Ring *ring_ = nullptr;
  std::unique_ptr<Lanes> lanes_;
  std::size_t turn_ = 0, filled_ = 0;
  std::vector<Run> runs_;                      // of the lane that is being filled
  std::vector<std::exception_ptr *> failures_; // of those who wrote since the last drain
};

} // namespace gds::remote
