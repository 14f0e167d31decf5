// What an HTTP response says of an object, checked against itself and against what is known.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gds::remote {

// Why an attempt failed. gds_store/services/http/responses.py has the words for each.
enum class Fault : std::uint8_t {
  none,
  expired, // The target did, so nothing was sent.
  curl,
  status,
  senseless_range,
  no_length,
  other_range,
  replaced,
  other_size,
  other_encoding,
  too_long,
  too_short,
  unwanted, // The body is longer than its request would take.
};

// A header that is absent is empty.
struct Version {
  std::optional<std::uint64_t> size;
  std::string etag, last_modified;
  std::optional<std::string> encoding;

  bool is_strong() const { return !etag.empty() && !etag.starts_with("W/"); }
  // Whether an answer that is of `other` may count for this one.
  Fault compare(const Version &other) const;
};

struct Answer {
  int status = 0;
  std::string head; // the lines after the status
  std::string body; // its beginning, unless it is an object's

  // These hold once `locate` has found no fault. The body is the object's from `first` to `end`.
  Version version;
  std::uint64_t first = 0;
  std::optional<std::uint64_t> end;
  bool ranged = false;
  bool counted = false; // libcurl holds the body to a Content-Length.

  // Takes a line of the response. Returns whether that was the last before the body.
  bool add(std::string_view line);
  Fault locate();

private:
  std::string content_range_, content_length_;
  bool chunked_ = false;
};

} // namespace gds::remote
