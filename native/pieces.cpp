#include "pieces.h"

#include "pages.h"

namespace gds {
namespace {

// Less than this does not pay for waking another thread.
constexpr std::uint64_t kLeastBytes = 512 << 10;
constexpr std::uint64_t kMostParts = 2048;
// A part this long is read by itself, and so without staging where its address allows.
constexpr std::uint64_t kLongBytes = 512 << 10;

std::uint64_t divided(std::uint64_t amount, std::uint64_t by) { return (amount + by - 1) / by; }

} // namespace

Pieces::Pieces(std::deque<Channel> &channels, std::size_t most_bytes, std::size_t workers,
               std::uint64_t least_parts)
    : channels_(channels) {
  std::uint64_t parts = 0;
  for (const Channel &channel : channels)
    for (const Part &part : channel.extent().parts)
      total_bytes_ += part.nbytes, parts++;
  // Two for each worker even out a late start.
  std::uint64_t shares = 2 * workers;
  piece_bytes_ = std::min(most_bytes, page_ceil(std::max(kLeastBytes, total_bytes_ / shares)));
  piece_parts_ = std::clamp(divided(parts, shares), least_parts, kMostParts);
  workers_ = std::min(workers,
                      std::max(divided(total_bytes_, piece_bytes_), divided(parts, piece_parts_)));
  skip_finished();
}

bool Pieces::next(Piece &piece) {
  std::scoped_lock lock(mutex_);
  if (channel_ == channels_.size())
    return false;
  piece.channel = &channels_[channel_];
  piece.parts.clear();
  std::span<const Part> parts = piece.channel->extent().parts;
  auto is_long = [&](const Part &part) {
    return part.nbytes >= kLongBytes || within_page(part.offset) + part.nbytes > piece_bytes_;
  };
  if (const Part &part = parts[part_]; is_long(part)) {
    std::uint64_t offset = part.offset + done_bytes_;
    std::uint64_t nbytes = std::min(part.nbytes - done_bytes_, piece_bytes_ - within_page(offset));
    piece.parts.push_back({part.position + done_bytes_, offset, nbytes});
    done_bytes_ += nbytes;
  } else {
    for (std::uint64_t room = piece_bytes_; part_ < parts.size(); part_++) {
      const Part &next = parts[part_];
      if (is_long(next) || next.nbytes > room || piece.parts.size() == piece_parts_)
        break;
      if (next.nbytes)
        piece.parts.push_back(next);
      room -= next.nbytes;
    }
  }
  skip_finished();
  return true;
}

bool Pieces::exhausted() {
  std::scoped_lock lock(mutex_);
  return channel_ == channels_.size();
}

void Pieces::skip_finished() {
  for (; channel_ < channels_.size(); channel_++, part_ = 0)
    for (auto parts = channels_[channel_].extent().parts; part_ < parts.size(); part_++) {
      if (done_bytes_ < parts[part_].nbytes)
        return;
      done_bytes_ = 0;
    }
}

} // namespace gds
