#include "channel.h"

#include "io.h"
#include "pages.h"
#include "process.h"

#include <cstring>

namespace gds {
namespace {

// Up to this size one staged read is quicker than a direct one with two more for its ragged ends.
constexpr std::size_t kStagedWholeBytes = 512 << 10;

// Page-aligned memory, for bytes whose own place is not.
struct Stage {
  // Room for a piece that is widened to whole pages at both ends.
  static std::size_t nbytes() { return kSlotBytes + 2 * kPageBytes; }
  std::byte *memory = map_pages(nbytes());
};

const PerProcess<Pool<Stage>> stages;

Pool<Stage>::Lease take_stage(Caller &caller, std::size_t staging_bytes) {
  auto limit = std::max<std::size_t>(2, staging_bytes / Stage::nbytes());
  return stages->take(caller, limit, [] { return new Stage; });
}

bool is_in_step(const Chunk &chunk) { return !within_page(chunk.offset - number(chunk.address)); }

bool is_whole_pages(const Chunk &chunk) {
  return !within_page(chunk.offset | chunk.nbytes | number(chunk.address));
}

// What the chunks hold of the file's bytes from `start` to `end`.
std::vector<Chunk> between(std::span<const Chunk> chunks, std::uint64_t start, std::uint64_t end) {
  std::vector<Chunk> found;
  for (const Chunk &chunk : chunks)
    if (auto first = std::max(start, chunk.offset), last = std::min(end, chunk.end()); first < last)
      found.push_back({first, chunk.address + (first - chunk.offset), last - first});
  return found;
}

// Whether O_DIRECT may be at fault, and not the storage: for this file or for this memory.
bool is_refusal(const Failure &failure) {
  return failure.cause == Cause::system &&
         (failure.code == EINVAL || failure.code == EFAULT || failure.code == ENOTSUP);
}

} // namespace

Channel::Channel(const Extent &extent, Direction direction, std::size_t staging_bytes)
    : extent_(extent), direction_(direction), staging_bytes_(staging_bytes) {
  if (extent.registration)
    extent.registration->open(extent.fd, direction);
  if (extent.registration || extent.access == Access::buffered)
    return;
  int mode = direction == Direction::read ? O_RDONLY : O_WRONLY;
  int fd = open(link_of(extent.fd).c_str(), mode | O_DIRECT | O_CLOEXEC);
  refusal_ = fd < 0 ? errno : 0;
  direct_.reset(fd);
}

void Channel::move(Caller &caller, std::span<const Chunk> chunks) {
  if (extent_.memory) {
    for (auto [offset, address, nbytes] : chunks)
      extent_.memory->each(offset, nbytes, [&, at = address](std::byte *own, auto n) mutable {
        direction_ == Direction::read ? std::memmove(at, own, n) : std::memmove(own, at, n);
        at += n;
      });
    return;
  }
  if (extent_.registration) {
    for (const Chunk &chunk : chunks) {
      caller.check();
      extent_.registration->move(chunk, direction_);
    }
    return;
  }
  try {
    move_file(caller, chunks);
  } catch (const Failure &failure) {
    if (!extent_.expendable || failure.cause == Cause::stopped)
      throw;
    extent_.file->invalidate();
  }
}

void Channel::move_file(Caller &caller, std::span<const Chunk> chunks) {
  auto is_cached = [&] {
    Part whole{0, chunks[0].offset, chunks[0].nbytes};
    return extent_.access == Access::direct_unless_cached && chunks.size() == 1 &&
           extent_.file->holds_all({&whole, 1});
  };
  if (is_direct() && !is_cached()) {
    try {
      return direction_ == Direction::read ? read_direct(caller, chunks)
                                           : write_direct(caller, chunks);
    } catch (const Failure &failure) {
      if (!is_refusal(failure))
        throw;
      refusal_ = failure.code;
    }
  }
  if (direction_ == Direction::write)
    return write_chunks(extent_.fd, chunks);
  // Each may wait for the disk.
  constexpr std::size_t kBetweenChecks = 64;
  for (std::size_t i = 0; i < chunks.size(); i += kBetweenChecks) {
    caller.check();
    read_chunks(extent_.fd, chunks.subspan(i, std::min(kBetweenChecks, chunks.size() - i)),
                extent_.file->size());
  }
}

void Channel::read_direct(Caller &caller, std::span<const Chunk> chunks) {
  std::vector<Chunk> straight, staged;
  for (const Chunk &chunk : chunks) {
    if (is_whole_pages(chunk)) {
      straight.push_back(chunk);
    } else if (is_in_step(chunk) && chunk.nbytes > kStagedWholeBytes) {
      std::uint64_t start = page_ceil(chunk.offset), end = page_floor(chunk.end());
      straight.push_back(between({&chunk, 1}, start, end)[0]);
      std::ranges::copy(between({&chunk, 1}, 0, start), std::back_inserter(staged));
      std::ranges::copy(between({&chunk, 1}, end, UINT64_MAX), std::back_inserter(staged));
    } else {
      staged.push_back(chunk);
    }
  }
  read_chunks_at_once(caller, direct_.get(), straight, extent_.file->size());
  if (!staged.empty())
    read_staged(caller, std::move(staged));
}

// Reads runs of whole pages that cover the chunks, with no page twice, a stage at a time.
void Channel::read_staged(Caller &caller, std::vector<Chunk> chunks) {
  std::ranges::sort(chunks, {}, &Chunk::offset);
  auto stage = take_stage(caller, staging_bytes_);
  for (std::size_t first = 0; first < chunks.size();) {
    std::vector<Chunk> runs;
    std::vector<std::byte *> sources;
    std::size_t used = 0;
    for (const Chunk &chunk : std::span(chunks).subspan(first)) {
      bool joins = !runs.empty() && page_floor(chunk.offset) <= runs.back().end();
      std::uint64_t start = joins ? runs.back().end() : page_floor(chunk.offset);
      std::uint64_t more = std::max(page_ceil(chunk.end()), start) - start;
      if (used + more > Stage::nbytes())
        break;
      if (!joins)
        runs.push_back({start, stage->memory + used, 0});
      runs.back().nbytes += more, used += more;
      sources.push_back(runs.back().address + (chunk.offset - runs.back().offset));
    }
    read_chunks_at_once(caller, direct_.get(), runs, extent_.file->size());
    for (std::byte *source : sources) {
      std::memcpy(chunks[first].address, source, chunks[first].nbytes);
      first++;
    }
  }
}

// Whole pages go past the page cache, and the ragged ends through it.
void Channel::write_direct(Caller &caller, std::span<const Chunk> chunks) {
  auto apart = [](const Chunk &one, const Chunk &next) { return one.end() != next.offset; };
  if (std::ranges::adjacent_find(chunks, apart) != chunks.end())
    return write_chunks(extent_.fd, chunks);
  std::uint64_t start = page_ceil(chunks.front().offset);
  std::uint64_t end = std::max(start, page_floor(chunks.back().end()));
  std::vector<Chunk> body = between(chunks, start, end);
  if (std::ranges::all_of(body, is_whole_pages)) {
    write_chunks(direct_.get(), body);
  } else {
    auto stage = take_stage(caller, staging_bytes_);
    for (const Chunk &chunk : body)
      std::memcpy(stage->memory + (chunk.offset - start), chunk.address, chunk.nbytes);
    Chunk whole{start, stage->memory, end - start};
    write_chunks(direct_.get(), {&whole, 1});
  }
  write_chunks(extent_.fd, between(chunks, 0, start));
  write_chunks(extent_.fd, between(chunks, end, UINT64_MAX));
}

std::size_t stages_taken() { return stages->taken(); }

} // namespace gds
