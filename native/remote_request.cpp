#include "remote_request.h"

#include "remote_job.h"

#include <cstring>
#include <utility>

namespace gds::remote {
namespace {

constexpr std::size_t kLongBytes = 1 << 20;
// So short a body comes with its headers, and one report does for both.
constexpr std::size_t kPromptBytes = 64 << 10;
constexpr std::size_t kStreamPieceBytes = 256 << 10, kMostUnreadBytes = 4 << 20;

Contents allocate(std::size_t nbytes) {
  Contents contents;
  contents.bytes.reset(static_cast<std::byte *>(std::malloc(std::max<std::size_t>(nbytes, 1))));
  if (!contents.bytes)
    throw std::bad_alloc();
  return contents;
}

} // namespace

bool keep_reply(std::string &reply, std::span<const std::byte> bytes) {
  reply.append(reinterpret_cast<const char *>(bytes.data()),
               std::min(bytes.size(), kMostReplyBytes - reply.size()));
  return reply.size() < kMostReplyBytes;
}

std::string range_text(std::uint64_t offset, std::uint64_t end) {
  return std::to_string(offset) + "-" + std::to_string(end - 1);
}

Fault Scatter::check(Answer &answer) {
  std::scoped_lock lock(mutex_);
  if (learns_) {
    if (!answer.ranged || answer.version.size < version_.size)
      return Fault::other_size;
    version_ = answer.version, learns_ = false;
  }
  Fault fault = version_.compare(answer.version);
  if (fault == Fault::none)
    answer.version.size = version_.size;
  return fault;
}

Fetch::Fetch(std::shared_ptr<Scatter> scatter, std::size_t first_part, std::size_t end_part)
    : scatter_(std::move(scatter)),
      parts_(std::span(scatter_->parts).subspan(first_part, end_part - first_part)),
      position_(parts_[0].offset) {
  for (const Part &part : parts_)
    end_ = std::max(end_, part.offset + part.nbytes);
  is_long = end_ - position_ >= kLongBytes;
  reports_success = false;
}

std::string Fetch::range() const { return range_text(std::min(position_, end_ - 1), end_); }

Fault Fetch::accept(Answer &answer) {
  Fault fault = answer.locate();
  if (fault == Fault::none)
    fault = scatter_->check(answer);
  if (fault != Fault::none)
    return fault;
  std::uint64_t size = answer.version.size.value_or(0), end = answer.end.value_or(size);
  if (answer.first > position_ || end <= position_ || end > size)
    return Fault::other_range;
  answer.end = answer_end_ = end;
  accepted_at_ = position_, is_sure_ = answer.counted;
  return Fault::none;
}

Request::Flow Fetch::take(Staging &staging, std::uint64_t at, std::span<const std::byte> bytes) {
  std::uint64_t end = std::min(at + bytes.size(), end_);
  for (const Part &part : parts_.subspan(next_part_)) {
    if (part.offset >= end)
      break;
    std::uint64_t from = std::max(part.offset, position_);
    if (std::uint64_t to = std::min(part.offset + part.nbytes, end); from < to)
      staging.write(scatter_->memory, part.position + (from - part.offset),
                    bytes.subspan(from - at, to - from), failure);
  }
  position_ = std::max(position_, end);
  while (next_part_ < parts_.size() &&
         parts_[next_part_].offset + parts_[next_part_].nbytes <= position_)
    next_part_++;
  return position_ == end_ && answer_end_ > end_ ? Flow::enough : Flow::more;
}

bool Fetch::conclude(Report &report) {
  if (report.fault != Fault::none && !is_sure_)
    position_ = accepted_at_, next_part_ = 0;
  report.progress = position_ - accepted_at_;
  if (position_ == end_)
    report.fault = Fault::none;
  return position_ == end_ || report.fault != Fault::none;
}

Collect::Collect(std::string range, std::size_t most_bytes, bool streams)
    : range_(std::move(range)), most_bytes_(most_bytes), streams_(streams) {}

std::string Collect::range() const {
  return is_resumable_ ? range_text(std::min(position(), end() - 1), end()) : range_;
}

Fault Collect::accept_rest(Answer &answer) const {
  if (Fault fault = version_.compare(answer.version); fault != Fault::none)
    return fault;
  bool fits = answer.counted && answer.first <= position() && answer.end == end();
  return fits ? Fault::none : Fault::other_range;
}

Fault Collect::accept(Answer &answer) {
  if (Fault fault = answer.locate(); fault != Fault::none)
    return fault;
  if (is_resumable_)
    return accept_rest(answer);
  bool fits = answer.end && *answer.end - answer.first <= most_bytes_;
  if (!streams_ && answer.end && !fits)
    return Fault::unwanted;
  in_pieces_ = streams_ && !fits, overflowed_ = false;
  piece_bytes_ = fits ? *answer.end - answer.first : streams_ ? kStreamPieceBytes : most_bytes_;
  piece_ = allocate(piece_bytes_);
  if (in_pieces_) // Its reader may take any time, and must not keep others waiting.
    job->stop_counting(*this);
  if (in_pieces_ || (streams_ && piece_bytes_ > kPromptBytes)) {
    Report report;
    report.answer = answer;
    is_resumable_ = fits && answer.ranged && answer.counted && answer.version.is_strong();
    version_ = answer.version, first_ = answer.first;
    job->tell(*this, std::move(report));
  }
  return Fault::none;
}

bool Collect::has_room() const { return !in_pieces_ || job->unread_bytes() < kMostUnreadBytes; }

Request::Flow Collect::take(Staging &, std::uint64_t at, std::span<const std::byte> bytes) {
  if (!has_room())
    return Flow::pause;
  if (is_resumable_) // The attempt before this one may have got further meanwhile.
    bytes = bytes.subspan(std::min<std::uint64_t>(position() - at, bytes.size()));
  while (!bytes.empty()) {
    if (piece_.nbytes == piece_bytes_) {
      overflowed_ = !in_pieces_;
      if (overflowed_)
        return Flow::enough;
      Report report;
      report.bytes = std::exchange(piece_, allocate(piece_bytes_));
      job->tell(*this, std::move(report));
    }
    std::size_t share = std::min(bytes.size(), piece_bytes_ - piece_.nbytes);
    std::memcpy(piece_.bytes.get() + piece_.nbytes, bytes.data(), share);
    piece_.nbytes += share, bytes = bytes.subspan(share);
  }
  return Flow::more;
}

bool Collect::conclude(Report &report) {
  if (overflowed_)
    report.fault = Fault::unwanted;
  if (report.fault == Fault::none && piece_.nbytes == piece_bytes_) {
    report.bytes = std::move(piece_);
  } else if (report.fault == Fault::none) { // Python may keep it, so it should not be oversized.
    report.bytes = allocate(piece_.nbytes);
    std::memcpy(report.bytes.bytes.get(), piece_.bytes.get(), report.bytes.nbytes = piece_.nbytes);
  }
  if (!is_resumable_)
    piece_ = {};
  return true;
}

Send::Send(std::string method, Memory body) : method(std::move(method)), body(std::move(body)) {
  is_long = this->body.views.nbytes() >= kLongBytes;
}

Fault Send::accept(Answer &answer) {
  reply_.clear();
  return answer.status / 100 == 2 ? Fault::none : Fault::status;
}

Request::Flow Send::take(Staging &, std::uint64_t, std::span<const std::byte> bytes) {
  return keep_reply(reply_, bytes) ? Flow::more : Flow::enough;
}

bool Send::conclude(Report &report) {
  if (report.answer)
    report.answer->body = std::move(reply_);
  return true;
}

} // namespace gds::remote
