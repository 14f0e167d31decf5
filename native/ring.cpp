#include "ring.h"

#include "pages.h"

namespace gds {
namespace {

// While an error is on its way. If this fails too the context is broken, and copies no more.
void settle(Caller &caller, Stream stream) {
  caller.let_go();
  driver().await_stream(stream);
}

} // namespace

Ring::Ring(Context context, int numa_node) : context_(context), numa_node_(numa_node) {
  Current current(context);
  for (auto &pair : streams_)
    for (Stream &stream : pair)
      require(driver().new_stream(&stream, Driver::kStreamNonBlocking));
  require(driver().new_stream(&direct_, Driver::kStreamNonBlocking));
}

std::size_t Ring::pinned_bytes() const { return slots_.made() * kSlotBytes; }

Ring::Slot *Ring::new_slot() {
  auto slot = std::make_unique<Slot>();
  slot->memory = map_pages(kSlotBytes, numa_node_);
  try {
    for (Event &event : slot->copied)
      require(driver().new_event(&event, Driver::kEventWithoutTiming));
    require(driver().pin(slot->memory, kSlotBytes, 0), Cause::pinning);
  } catch (...) {
    for (Event event : slot->copied)
      if (event)
        driver().destroy_event(event);
    unmap_pages(slot->memory, kSlotBytes);
    throw;
  }
  slot->number = numbered_++;
  return slot.release();
}

void Ring::copy(Caller &caller, const Views &to, const Views &from, std::span<const Part> parts) {
  // The driver stages pageable memory during the call, so steps keep the checks coming.
  constexpr std::uint64_t kStepBytes = 64 << 20;
  caller.let_go();
  Current current(context_);
  Copies copies;
  std::uint64_t queued = 0;
  auto add = [&](std::byte *target, std::byte *source, std::uint64_t nbytes) {
    for (std::uint64_t done = 0; done < nbytes; done += kStepBytes) {
      std::uint64_t step = std::min(nbytes - done, kStepBytes);
      copies.add(target + done, source + done, step);
      queued += step;
      if (queued >= kStepBytes) {
        copies.submit(direct_);
        queued = 0;
        caller.check();
      }
    }
  };
  try {
    for (auto [position, offset, nbytes] : parts)
      to.each(position, nbytes, [&, at = offset](std::byte *target, std::uint64_t n) mutable {
        from.each(at, n, [&](std::byte *source, std::uint64_t share) {
          add(target, source, share);
          target += share;
        });
        at += n;
      });
    copies.submit(direct_);
    require(driver().await_stream(direct_));
  } catch (...) {
    settle(caller, direct_);
    throw;
  }
}

Lanes::Lanes(Caller &caller, Ring &ring, Direction direction, std::size_t lane_bytes,
             std::size_t staging_bytes, bool lent)
    : caller_(caller), ring_(ring), current_(ring.context_), direction_(direction),
      lane_bytes_(lane_bytes), count_(std::min(Ring::kLanes, kSlotBytes / lane_bytes)) {
  std::size_t limit = std::max<std::size_t>(2, staging_bytes / kSlotBytes);
  if (lent)
    permit_ = ring.permits_.take(caller, limit * 3 / 4, [] { return new Ring::Permit; });
  limit = std::max(limit, ring.permits_.made() + 1); // Another store may have a larger limit.
  slot_ = ring.slots_.take(caller, limit, [&] { return ring.new_slot(); });
  stream_ = ring.streams_[direction == Direction::write][slot_->number % 2];
}

Lanes::~Lanes() {
  if (std::ranges::count(in_flight_, true))
    settle(caller_, stream_);
}

std::byte *Lanes::wait(std::size_t turn) {
  std::size_t lane = turn % count_;
  if (in_flight_[lane]) {
    wait_for_copies(caller_, slot_->copied[lane]);
    in_flight_[lane] = false;
  }
  return slot_->memory + lane * lane_bytes_;
}

void Lanes::wait_for_all() {
  for (std::size_t lane = 0; lane < count_; lane++)
    wait(lane);
}

void Lanes::copy(std::size_t turn, std::byte *staged, std::span<const Part> parts,
                 const Views &memory) {
  for (std::size_t i = 0; i < parts.size();) {
    std::uint64_t position = parts[i].position, nbytes = 0;
    for (; i < parts.size() && parts[i].position == position + nbytes; i++)
      nbytes += parts[i].nbytes;
    memory.each(position, nbytes, [&](std::byte *device, std::size_t share) {
      if (direction_ == Direction::read)
        copies_.add(device, staged, share);
      else
        copies_.add(staged, device, share);
      staged += share;
    });
  }
  in_flight_[turn % count_] = true;
  copies_.submit(stream_);
  require(driver().record(slot_->copied[turn % count_], stream_));
}

} // namespace gds
