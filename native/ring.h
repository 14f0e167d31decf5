// The pinned ring of a GPU, through which the bounce route moves bytes.
#pragma once

#include "pool.h"
#include "streams.h"
#include "views.h"

#include <array>
#include <span>

namespace gds {

enum class Direction : std::uint8_t { read, write };

// Slots that are pinned when first needed and then kept, and streams that wait for no others.
class Ring : Immovable {
public:
  Ring(Context context, int numa_node);

  // Fills `to` from `from` with no slot between. Either may be on the host, or on any GPU.
  void copy(Caller &caller, const Views &to, const Views &from, std::span<const Part> parts);

  std::size_t pinned_bytes() const;
  std::size_t taken() { return slots_.taken() + permits_.taken(); }

private:
  friend class Lanes;
  static constexpr std::size_t kLanes = 4;

  struct Slot {
    std::byte *memory = nullptr;
    std::array<Event, kLanes> copied{};
    std::size_t number = 0;
  };
  struct Permit {};

  Slot *new_slot();

  Context context_;
  int numa_node_;
  // Two for each direction, so that one's copy runs while the other's is set up.
  std::array<std::array<Stream, 2>, 2> streams_{};
  Stream direct_ = nullptr;
  Pool<Slot> slots_;
  Pool<Permit> permits_;
  std::atomic<std::size_t> numbered_ = 0;
};

// One worker's slot, cut into lanes: it fills or drains one while the others are being copied.
// No copy is in flight once this is gone.
class Lanes : Immovable {
public:
  // A slot that is `lent` waits for a network, so some are always kept from those.
  Lanes(Caller &caller, Ring &ring, Direction direction, std::size_t lane_bytes,
        std::size_t staging_bytes, bool lent = false);
  ~Lanes();

  std::size_t count() const { return count_; }
  // Whether another worker waits for a slot.
  bool in_demand() const { return ring_.slots_.in_demand(); }

  // A lane, once its last copy is over. Turns go round the lanes.
  std::byte *wait(std::size_t turn);
  void wait_for_all();
  // Queues the copies between parts of `memory` and the bytes that are packed at `staged`.
  void copy(std::size_t turn, std::byte *staged, std::span<const Part> parts, const Views &memory);

private:
  Caller &caller_;
  Ring &ring_;
  Current current_;
  Direction direction_;
  std::size_t lane_bytes_, count_;
  Pool<Ring::Permit>::Lease permit_;
  Pool<Ring::Slot>::Lease slot_;
  Stream stream_ = nullptr;
  std::array<bool, Ring::kLanes> in_flight_{};
  Copies copies_;
};

} // namespace gds
