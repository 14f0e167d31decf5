#include "remote_staging.h"

#include "pages.h"

#include <cstring>

namespace gds::remote {
namespace {

constexpr std::size_t kLaneBytes = kSlotBytes / 2;

} // namespace

void Staging::write(const Memory &memory, std::uint64_t position, std::span<const std::byte> bytes,
                    std::exception_ptr &failure) {
  if (!memory.ring)
    return memory.views.each(position, bytes.size(), [&](std::byte *address, std::size_t share) {
      std::memcpy(address, bytes.data(), share);
      bytes = bytes.subspan(share);
    });
  if (memory.ring != ring_)
    drain();
  if (std::ranges::find(failures_, &failure) == failures_.end())
    failures_.push_back(&failure);
  try {
    if (!lanes_)
      lanes_ = std::make_unique<Lanes>(
          caller_, *(ring_ = memory.ring),
          Lanes::Use{Direction::read, kLaneBytes, kSlotBytes, memory.staging_bytes});
    while (!bytes.empty()) {
      std::size_t share = std::min(bytes.size(), kLaneBytes - filled_);
      std::memcpy(lanes_->wait(turn_) + filled_, bytes.data(), share);
      if (Run *last = runs_.empty() ? nullptr : &runs_.back();
          last && last->views == &memory.views && last->position + last->nbytes == position)
        last->nbytes += share;
      else
        runs_.push_back({&memory.views, position, share});
      bytes = bytes.subspan(share), position += share, filled_ += share;
      if (filled_ == kLaneBytes)
        send_lane();
    }
  } catch (...) {
    release(std::current_exception());
  }
}

void Staging::read(const Memory &memory, std::uint64_t position, std::span<std::byte> out) {
  if (!memory.ring)
    return memory.views.each(position, out.size(), [&](std::byte *address, std::size_t share) {
      std::memcpy(out.data(), address, share);
      out = out.subspan(share);
    });
  drain(); // To wait for a slot while holding one could deadlock.
  Lanes lane(caller_, *memory.ring,
             {Direction::write, kSmallTransferBytes, out.size(), memory.staging_bytes});
  Part part{position, 0, out.size()};
  lane.copy(0, lane.wait(0), {&part, 1}, memory.views);
  std::memcpy(out.data(), lane.wait(0), out.size());
}

void Staging::send_lane() {
  Views places;
  for (const Run &run : runs_)
    run.views->each(run.position, run.nbytes,
                    [&](std::byte *address, std::size_t share) { places.add(address, share); });
  Part whole{0, 0, filled_};
  lanes_->copy(turn_, lanes_->wait(turn_), {&whole, 1}, places);
  turn_++, filled_ = 0, runs_.clear();
}

void Staging::drain() noexcept try {
  if (filled_)
    send_lane();
  if (lanes_)
    lanes_->wait_for_all();
  release(nullptr);
} catch (...) {
  release(std::current_exception());
}

void Staging::release(const std::exception_ptr &failure) noexcept {
  lanes_.reset();
  for (std::exception_ptr *theirs : failures_)
    *theirs = *theirs ? *theirs : failure;
  ring_ = nullptr, turn_ = filled_ = 0, runs_.clear(), failures_.clear();
}

} // namespace gds::remote
