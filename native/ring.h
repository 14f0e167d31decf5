// What the bounce route has for each GPU: pinned slots, streams and workers.
#pragma once

#include "pinned.h"
#include "pool.h"
#include "team.h"

#include <array>
#include <span>

namespace gds {

enum class Direction : std::uint8_t { read, write };

// A transfer of up to this size has slots and a stream that no larger one uses.
constexpr std::size_t kSmallTransferBytes = 1 << 20;

// gds_store/memory/rings.py says what each means.
struct RingSettings {
  std::size_t piece_bytes, lanes, streams, workers;
  bool sleeps;
  Batching batching;
};

// Slots that are pinned when first needed and then kept, and streams that wait for no others.
class Ring : Immovable {
public:
  static constexpr std::size_t kMostLanes = 8;

  // Its slots lie on the NUMA node unless that is negative, and its workers run on the `cpus`.
  Ring(Context context, const RingSettings &settings, int numa_node, std::vector<int> cpus);
  // Gives all back. Nothing may be using the ring, now or later.
  void close();

  Context context() const { return context_; }
  Threads &threads() { return *threads_; }
  // How many workers, and how large a piece, this much staging memory has lanes for.
  std::size_t most_workers(std::size_t staging_bytes) const;
  std::size_t most_piece_bytes(std::size_t staging_bytes) const;

  // Fills `to` from `from` with no slot between. Each is pinned, or is on this GPU; or else `from`
  // is on the GPU of `peer`.
  void copy(Caller &caller, const Views &to, const Views &from, std::span<const Part> parts,
            Direction direction, Context peer = nullptr);

  std::size_t pinned_bytes() const;
  std::size_t taken() { return slots_.taken() + small_slots_.taken() + permits_.taken(); }

private:
  friend class Lanes;

  // A point in one of the ring's streams.
  class Copied : Immovable {
  public:
    ~Copied();
    void record(const Ring &ring, Stream stream);
    void wait(Caller &caller) const { wait_for_copies(caller, event_); }

  private:
    Event event_ = nullptr;
  };
  struct Slot {
    Pinned memory;
    std::array<Copied, kMostLanes> copied{};
  };
  struct Permit {};

  Stream stream(Direction direction, bool small);

  Context context_;
  RingSettings settings_;
  int numa_node_;
  std::size_t slot_bytes_;
  Threads *threads_ = nullptr;
  // Those to the GPU, those from it, and the one for small transfers.
  std::vector<Stream> streams_;
  std::atomic<std::size_t> turn_ = 0;
  Pool<Slot> slots_, small_slots_;
  Pool<Permit> permits_;
};

// One worker's pinned memory, as lanes: it fills or drains one while the others are being copied.
// No copy is in flight once this is gone.
class Lanes : Immovable {
public:
  struct Use {
    Direction direction;
    std::size_t lane_bytes, transfer_bytes, staging_bytes;
    // The one lane waits for Python, and maybe for a network. Some slots are kept from such uses.
    bool lent = false;
  };

  Lanes(Caller &caller, Ring &ring, const Use &use);
  ~Lanes();

  std::size_t count() const { return count_; }
  // Whether another worker waits for a slot.
  bool in_demand() const { return !small_ && ring_.slots_.in_demand(); }

  // A lane, once its last copy is over. Turns go round the lanes.
  std::byte *wait(std::size_t turn);
  void wait_for_all();
  // Queues the copies between parts of `memory` and the bytes that are packed at `staged`.
  void copy(std::size_t turn, std::byte *staged, std::span<const Part> parts, const Views &memory) {
    copy(turn, staged, parts, memory, direction_);
  }
  void copy(std::size_t turn, std::byte *staged, std::span<const Part> parts, const Views &memory,
            Direction direction);

private:
  struct Lane {
    std::byte *memory = nullptr;
    Ring::Copied *copied = nullptr;
    bool in_flight = false;
  };

  void take_slots(const Use &use);
  bool take(Pool<Ring::Slot> &pool, std::size_t limit, std::size_t lane_bytes, bool patient);

  Caller &caller_;
  Ring &ring_;
  Current current_;
  Direction direction_;
  bool small_;
  Stream stream_;
  Pool<Ring::Permit>::Lease permit_;
  std::array<Pool<Ring::Slot>::Lease, Ring::kMostLanes> slots_; // by their first lanes
  std::array<Lane, Ring::kMostLanes> lanes_;
  std::size_t count_ = 0;
  Copies copies_;
};

} // namespace gds
