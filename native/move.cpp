#include "move.h"

#include "pages.h"
#include "pieces.h"
#include "streams.h"
#include "team.h"

namespace gds {
namespace {

constexpr std::uint64_t kBriefParts = 64;

void move_in_place(Caller &caller, const Transfer &transfer, Pieces &pieces) {
  std::vector<Chunk> chunks;
  for (Piece piece; caller.check(), pieces.next(piece); chunks.clear()) {
    for (auto [position, offset, nbytes] : piece.parts)
      transfer.memory.each(position, nbytes, [&, at = offset](std::byte *address, auto n) mutable {
        chunks.push_back({at, address, n});
        at += n;
      });
    piece.channel->move(caller, chunks);
  }
}

// A lone part lies at its own offset within a page, which suits O_DIRECT. Several are packed.
std::byte *start_in(std::byte *lane, const Piece &piece) {
  return lane + (piece.parts.size() == 1 ? within_page(piece.parts[0].offset) : 0);
}

std::vector<Chunk> chunks_in(std::byte *lane, const Piece &piece) {
  std::vector<Chunk> chunks;
  chunks.reserve(piece.parts.size());
  for (std::byte *at = start_in(lane, piece); const Part &part : piece.parts) {
    chunks.push_back({part.offset, at, part.nbytes});
    at += part.nbytes;
  }
  return chunks;
}

// Each of these two works until the pieces run out, or another worker wants its slot.
void upload(Caller &caller, const Transfer &transfer, Pieces &pieces, Lanes &lanes) {
  Piece piece;
  for (std::size_t turn = 0; !(turn && lanes.in_demand()) && pieces.next(piece); turn++) {
    std::byte *lane = lanes.wait(turn);
    std::vector<Chunk> chunks = chunks_in(lane, piece);
    if (Chunk &only = chunks[0]; chunks.size() == 1 && piece.channel->is_direct())
      only = {page_floor(only.offset), lane, page_ceil(only.end()) - page_floor(only.offset)};
    piece.channel->move(caller, chunks);
    lanes.copy(turn, start_in(lane, piece), piece.parts, transfer.memory);
    caller.check();
  }
  lanes.wait_for_all();
}

void download(Caller &caller, const Transfer &transfer, Pieces &pieces, Lanes &lanes) {
  std::deque<Piece> copying;
  for (std::size_t turn = 0;; turn++) {
    while (copying.size() < lanes.count()) {
      std::size_t ahead = turn + copying.size();
      Piece piece;
      if ((ahead && lanes.in_demand()) || !pieces.next(piece))
        break;
      lanes.copy(ahead, start_in(lanes.wait(ahead), piece), piece.parts, transfer.memory);
      copying.push_back(std::move(piece));
    }
    if (copying.empty())
      return;
    copying.front().channel->move(caller, chunks_in(lanes.wait(turn), copying.front()));
    copying.pop_front();
    caller.check();
  }
}

void bounce(Caller &caller, const Transfer &transfer, Pieces &pieces) {
  while (caller.check(), !pieces.exhausted()) {
    Lanes lanes(
        caller, *transfer.ring,
        {transfer.direction, pieces.piece_bytes(), pieces.total_bytes(), transfer.staging_bytes});
    (transfer.direction == Direction::read ? upload : download)(caller, transfer, pieces, lanes);
  }
}

// Moves an extent with no slot between if it is pinned, and its runs are too long to gain by being
// packed. Returns whether it did.
bool move_pinned(Caller &caller, const Transfer &transfer, const Extent &extent) {
  constexpr std::uint64_t kLongRunBytes = 64 << 10;
  std::uint64_t nbytes = 0;
  for (const Part &part : extent.parts)
    nbytes += part.nbytes;
  if (!extent.memory || nbytes < kLongRunBytes * extent.parts.size())
    return false;
  Current current(transfer.ring->context());
  if (!std::ranges::all_of(extent.parts, [&](const Part &part) {
        return is_pinned(*extent.memory, part.offset, part.nbytes);
      }))
    return false;
  if (transfer.direction == Direction::read) {
    transfer.ring->copy(caller, transfer.memory, *extent.memory, extent.parts, Direction::read);
    return true;
  }
  std::vector<Part> parts(extent.parts.begin(), extent.parts.end());
  for (Part &part : parts)
    std::swap(part.position, part.offset);
  transfer.ring->copy(caller, *extent.memory, transfer.memory, parts, Direction::write);
  return true;
}

} // namespace

int move(Caller &caller, const Transfer &transfer) {
  std::deque<Channel> channels;
  std::size_t most_bytes = page_ceil(std::max<std::size_t>(1, transfer.piece_bytes));
  std::size_t workers = std::max<std::size_t>(1, transfer.workers);
  Ring *ring = transfer.ring;
  for (const Extent &extent : transfer.extents) {
    if (!extent.memory || extent.parts.size() > kBriefParts)
      caller.release_gil();
    if (extent.access != Access::buffered)
      most_bytes = std::min(most_bytes, kSlotBytes);
    if (!ring || !move_pinned(caller, transfer, extent))
      channels.emplace_back(extent, transfer.direction, transfer.staging_bytes);
  }
  if (ring) {
    workers = std::min(workers, ring->most_workers(transfer.staging_bytes));
    most_bytes = std::min(most_bytes, ring->most_piece_bytes(transfer.staging_bytes));
  }
  Pieces pieces(channels, most_bytes, workers);
  if (pieces.total_bytes() > kBriefBytes)
    caller.release_gil();

  if (ring)
    ring->threads().parallel_for(caller, pieces.workers(),
                                 [&](Caller &worker) { bounce(worker, transfer, pieces); });
  else
    parallel_for(caller, pieces.workers(),
                 [&](Caller &worker) { move_in_place(worker, transfer, pieces); });
  for (const Channel &channel : channels)
    if (channel.refusal())
      return channel.refusal();
  return 0;
}

void move_by_cufile(Caller &caller, const Transfer &transfer, Context context) {
  caller.release_gil();
  Current current(context);
  std::deque<Channel> channels;
  for (const Extent &extent : transfer.extents)
    channels.emplace_back(extent, transfer.direction, 0);
  // Each call waits for the storage, so even short parts are shared out one by one.
  Pieces pieces(channels, page_ceil(transfer.piece_bytes), transfer.workers, 1);
  parallel_for(caller, pieces.workers(), [&](Caller &worker) {
    Current its(context);
    move_in_place(worker, transfer, pieces);
  });
}

} // namespace gds
