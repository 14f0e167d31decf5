#include "ring.h"

#include "pages.h"

namespace gds {
namespace {

// Together they take the place of one other slot.
constexpr std::size_t kSmallSlots = kSlotBytes / kSmallTransferBytes;
constexpr std::size_t kFewestSlots = 2;

// Without that attribute, as under WSL, a batch on registered memory ends the context.
bool takes_batches() {
  int device = 0, usable = 0;
  require(driver().get_device(&device));
  require(driver().device_attribute(&usable, Driver::kTakesHostPointers, device));
  return usable && driver().copy_batch;
}

} // namespace

Ring::Ring(Context context, const RingSettings &settings, int numa_node, std::vector<int> cpus)
    : context_(context), settings_(settings), numa_node_(numa_node),
      slot_bytes_(std::max(kSlotBytes, settings.piece_bytes)), streams_(2 * settings.streams + 1) {
  if (!settings.piece_bytes || !settings.streams || !settings.workers || !settings.lanes ||
      settings.lanes > kMostLanes || within_page(settings.piece_bytes))
    throw std::invalid_argument(
        "a ring needs 1 to 8 lanes, pieces of whole pages, streams and workers");
  Current current(context);
  if (!takes_batches())
    settings_.batching.most = 0;
  for (Stream &stream : streams_)
    require(driver().new_stream(&stream, Driver::kStreamNonBlocking));
  threads_ = new Threads(settings.workers - 1, std::move(cpus), "gds-gpu");
}

void Ring::close() {
  Current current(context_);
  threads_->close();
  slots_.clear(), small_slots_.clear();
  for (Stream stream : streams_)
    driver().destroy_stream(stream);
}

std::size_t Ring::most_workers(std::size_t staging_bytes) const {
  std::size_t fitting = staging_bytes / (settings_.lanes * settings_.piece_bytes);
  return std::min(settings_.workers, std::max(kFewestSlots, fitting));
}

std::size_t Ring::most_piece_bytes(std::size_t staging_bytes) const {
  std::size_t share = std::max(slot_bytes_, staging_bytes / kFewestSlots);
  return std::min(settings_.piece_bytes, page_floor(share / settings_.lanes));
}

std::size_t Ring::pinned_bytes() const {
  return slots_.made() * slot_bytes_ + small_slots_.made() * kSmallTransferBytes;
}

Stream Ring::stream(Direction direction, bool small) {
  std::size_t first = direction == Direction::read ? 0 : settings_.streams;
  return small ? streams_.back() : streams_[first + turn_++ % settings_.streams];
}

Ring::Copied::~Copied() {
  if (event_)
    driver().destroy_event(event_);
}

void Ring::Copied::record(const Ring &ring, Stream stream) {
  unsigned flags = Driver::kEventWithoutTiming | (ring.settings_.sleeps ? Driver::kEventSleeps : 0);
  if (!event_)
    require(driver().new_event(&event_, flags));
  require(driver().record(event_, stream));
}

void Ring::copy(Caller &caller, const Views &to, const Views &from, std::span<const Part> parts,
                Direction direction, Context peer) {
  // Two steps are in flight at most, so Ctrl-C and other transfers get their turn.
  constexpr std::uint64_t kStepBytes = 32 << 20;
  std::uint64_t total = 0, queued = 0, steps = 0;
  for (const Part &part : parts)
    total += part.nbytes;
  if (total > kBriefBytes)
    caller.release_gil();
  Current current(context_);
  bool small = total <= kSmallTransferBytes;
  Stream on = stream(direction, small);
  Copies copies(settings_.batching);
  std::array<Copied, 2> copied;
  auto end_step = [&] {
    copies.submit(on);
    copied[steps % 2].record(*this, on);
    if (steps++)
      copied[steps % 2].wait(caller);
    queued = 0;
    caller.check();
  };
  auto add = [&](std::byte *target, std::byte *source, std::uint64_t nbytes) {
    for (std::uint64_t done = 0; done < nbytes; done += kStepBytes) {
      std::uint64_t step = std::min(nbytes - done, kStepBytes);
      if (queued + step > kStepBytes)
        end_step();
      // The plain call fails for memory that is mapped, as PyTorch's expandable segments are.
      if (peer)
        require(driver().copy_peer(target + done, context_, source + done, peer, step, on));
      else
        copies.add(target + done, source + done, step);
      queued += step;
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
    if (small) {
      copies.submit(on);
      return wait_for_copies(caller, on);
    }
    end_step();
    copied[(steps - 1) % 2].wait(caller);
  } catch (...) {
    settle(caller, on);
    throw;
  }
}

Lanes::Lanes(Caller &caller, Ring &ring, const Use &use)
    : caller_(caller), ring_(ring), current_(ring.context_), direction_(use.direction),
      small_(use.transfer_bytes <= kSmallTransferBytes), stream_(ring.stream(direction_, small_)),
      copies_(ring.settings_.batching) {
  take_slots(use);
}

void Lanes::take_slots(const Use &use) {
  std::size_t fitting = use.staging_bytes / ring_.slot_bytes_;
  bool has_small_slots = fitting > kFewestSlots;
  std::size_t limit = has_small_slots ? fitting - 1 : kFewestSlots;
  if (use.lent)
    permit_ = ring_.permits_.take(caller_, limit * 3 / 4, [] { return new Ring::Permit; });
  limit = std::max(limit, ring_.permits_.made() + 1); // Another store may have a larger limit.

  auto take_any = [&](bool patient) { return take(ring_.slots_, limit, use.lane_bytes, patient); };
  if (small_ && has_small_slots && !use.lent) {
    auto take_small = [&](bool patient) {
      return take(ring_.small_slots_, kSmallSlots, use.lane_bytes, patient);
    };
    std::ignore = take_small(false) || take_any(false) || take_small(true);
    return;
  }
  take_any(true);
  // To wait for a second slot while holding one could deadlock, so it does with fewer lanes.
  while (count_ < ring_.settings_.lanes && count_ * use.lane_bytes < use.transfer_bytes &&
         take_any(false)) {
  }
}

// Adds the lanes of one more slot, if there is one.
bool Lanes::take(Pool<Ring::Slot> &pool, std::size_t limit, std::size_t lane_bytes, bool patient) {
  std::size_t nbytes = &pool == &ring_.slots_ ? ring_.slot_bytes_ : kSmallTransferBytes;
  auto make = [&] { return new Ring::Slot{{ring_.context_, nbytes, ring_.numa_node_}}; };
  auto &slot = slots_[count_] = pool.take(caller_, limit, make, patient);
  for (std::size_t i = 0; slot && i < nbytes / lane_bytes && count_ < ring_.settings_.lanes; i++)
    lanes_[count_++] = {slot->memory.address() + i * lane_bytes, &slot->copied[i]};
  return bool(slot);
}

Lanes::~Lanes() {
  if (std::ranges::any_of(lanes_, &Lane::in_flight))
    settle(caller_, stream_);
}

// The stream of small transfers holds little, so they wait for all of it, and need no event.
std::byte *Lanes::wait(std::size_t turn) {
  Lane &lane = lanes_[turn % count_];
  if (lane.in_flight) {
    small_ ? wait_for_copies(caller_, stream_) : lane.copied->wait(caller_);
    lane.in_flight = false;
  }
  return lane.memory;
}

void Lanes::wait_for_all() {
  for (std::size_t lane = 0; lane < count_; lane++)
    wait(lane);
}

void Lanes::copy(std::size_t turn, std::byte *staged, std::span<const Part> parts,
                 const Views &memory, Direction direction) {
  for (std::size_t i = 0; i < parts.size();) {
    std::uint64_t position = parts[i].position, nbytes = 0;
    for (; i < parts.size() && parts[i].position == position + nbytes; i++)
      nbytes += parts[i].nbytes;
    memory.each(position, nbytes, [&](std::byte *device, std::size_t share) {
      if (direction == Direction::read)
        copies_.add(device, staged, share);
      else
        copies_.add(staged, device, share);
      staged += share;
    });
  }
  Lane &lane = lanes_[turn % count_];
  lane.in_flight = true;
  copies_.submit(stream_);
  if (!small_)
    lane.copied->record(ring_, stream_);
}

} // namespace gds
