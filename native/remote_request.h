// The three kinds of request, and what each does with its bytes.
#pragma once

#include "remote_answer.h"
#include "remote_staging.h"
#include "remote_target.h"
#include "small_files.h"

#include <mutex>

namespace gds::remote {

class Job;
class Loop;
struct Server;

// What Python hears of a request.
struct Report {
  std::uint64_t request = 0, target = 0;
  bool ended = false;
  Fault fault = Fault::none;
  int code = 0; // a CURLcode
  std::string words;
  std::optional<Answer> answer;
  Contents bytes;
  std::uint64_t progress = 0; // the bytes that no later attempt needs to fetch again
};

// The target for the next attempts of some requests. The scheduler's lock guards it.
struct Route {
  std::shared_ptr<const Target> target;
  std::shared_ptr<Server> server;
};

// While it is in flight one loop owns it, and at other times the scheduler's lock guards it.
class Request : Immovable {
public:
  enum class Flow : std::uint8_t { more, pause, enough };

  virtual ~Request() = default;

  // For a Range header, or empty.
  virtual std::string range() const { return {}; }
  // Whether a second attempt may run beside one that has, or has not, been accepted.
  virtual bool can_hedge(bool /*accepted*/) const { return false; }
  // Whether the body of this answer will do. From then on no other attempt is heard.
  virtual Fault accept(Answer &answer) = 0;
  // The next bytes of that body, which begin `at` this offset of the object.
  virtual Flow take(Staging &, std::uint64_t at, std::span<const std::byte> bytes) = 0;
  // The accepted attempt is over. Its fault is the report's. False if more must be asked for.
  virtual bool conclude(Report &report) = 0;
  // Whether, after a pause, it can take bytes again.
  virtual bool has_room() const { return true; }

  std::uint64_t number = 0;
  Job *job = nullptr;
  std::shared_ptr<Route> route;
  Route taken;          // as it was when this flight began
  Loop *loop = nullptr; // while it is in flight
  bool counted = false; // against the level
  bool held = false;    // It has failed, and waits for Python.
  bool is_long = false; // It may keep a core busy.
  bool reports_success = true;
  std::exception_ptr failure; // one that is none of the server's or the network's
};

// Ranges of one version of an object, in the order of their offsets, and the memory for them.
class Scatter : Immovable {
public:
  // If it `learns`, only a least size is known, and the first answer fixes the version.
  Scatter(Version version, bool learns, Memory memory, std::span<const Part> parts)
      : memory(std::move(memory)), parts(parts.begin(), parts.end()), version_(std::move(version)),
        learns_(learns) {}

  // Whether the answer is of that version. If so it has its size.
  Fault check(Answer &answer);

  const Memory memory;
  const std::vector<Part> parts;

private:
  std::mutex mutex_;
  Version version_;
  bool learns_;
};

// One range that covers some of those parts. After a failure it goes on where it was.
class Fetch final : public Request {
public:
  Fetch(std::shared_ptr<Scatter> scatter, std::size_t first_part, std::size_t end_part);

  std::string range() const override;
  bool can_hedge(bool accepted) const override { return !accepted || is_sure_; }
  Fault accept(Answer &answer) override;
  Flow take(Staging &staging, std::uint64_t at, std::span<const std::byte> bytes) override;
  bool conclude(Report &report) override;

private:
  std::shared_ptr<Scatter> scatter_;
  std::span<const Part> parts_;
  std::size_t next_part_ = 0; // Those before it are complete.
  std::uint64_t position_, end_ = 0, accepted_at_ = 0, answer_end_ = 0;
  bool is_sure_ = false; // The bytes count as they come, and not only if their number is right.
};

// A GET of an object of which nothing is known. The body goes into new memory, which Python gets.
class Collect final : public Request {
public:
  // Without a range it asks for the whole object. A body of up to `most_bytes` comes in one piece.
  // If it `streams`, the headers are reported ahead of all but a short body, and a longer one comes
  // in pieces, as fast as Python takes them; if not, a longer body is unwanted.
  Collect(std::string range, std::size_t most_bytes, bool streams);

  std::string range() const override;
  bool can_hedge(bool accepted) const override { return !accepted || is_resumable_; }
  Fault accept(Answer &answer) override;
  Flow take(Staging &staging, std::uint64_t at, std::span<const std::byte> bytes) override;
  bool conclude(Report &report) override;
  bool has_room() const override;

private:
  Fault accept_rest(Answer &answer) const;
  // Where in the object the next byte of a resumable range lies, and where that ends.
  std::uint64_t position() const { return first_ + piece_.nbytes; }
  std::uint64_t end() const { return first_ + piece_bytes_; }

  std::string range_;
  std::size_t most_bytes_, piece_bytes_ = 0;
  bool streams_, in_pieces_ = false, overflowed_ = false;
  Contents piece_;
  // Python has the headers of a range that comes in one piece, and whose ETag rules out a mix of
  // versions. So another attempt may complete it.
  bool is_resumable_ = false;
  Version version_;
  std::uint64_t first_ = 0;
};

// Any method, with a body or none. The answer's own body is short. It is never sent twice at once,
// as the loser might land after a later write.
class Send final : public Request {
public:
  Send(std::string method, Memory body);

  Fault accept(Answer &answer) override;
  Flow take(Staging &staging, std::uint64_t at, std::span<const std::byte> bytes) override;
  bool conclude(Report &report) override;

  const std::string method;
  const Memory body;

private:
  std::string reply_;
};

// Of a body that is no object's, this much is kept.
constexpr std::size_t kMostReplyBytes = 64 << 10;

// Returns whether there is room for more.
bool keep_reply(std::string &reply, std::span<const std::byte> bytes);
std::string range_text(std::uint64_t offset, std::uint64_t end);

} // namespace gds::remote
