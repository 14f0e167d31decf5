#include "remote_answer.h"

#include <algorithm>
#include <charconv>

namespace gds::remote {
namespace {

constexpr int kOk = 200, kPartialContent = 206, kRangeNotSatisfiable = 416;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char &letter : lower)
    letter = letter >= 'A' && letter <= 'Z' ? char(letter - 'A' + 'a') : letter;
  return lower;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// Each of these two takes something from the front of the text, if it is there.
bool take_word(std::string_view &text, std::string_view word) {
  bool found = text.starts_with(word);
  text.remove_prefix(found ? word.size() : 0);
  return found;
}

std::optional<std::uint64_t> take_number(std::string_view &text) {
  std::uint64_t value = 0;
  auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || value >= INT64_MAX)
    return {};
  text.remove_prefix(rest - text.data());
  return value;
}

std::optional<std::uint64_t> whole_number(std::string_view text) {
  auto value = take_number(text);
  return text.empty() ? value : std::nullopt;
}

struct ContentRange {
  std::uint64_t first, end;
  std::optional<std::uint64_t> size;
};

std::optional<ContentRange> parse_range(std::string_view text) {
  if (take_word(text, "bytes ") || take_word(text, "bytes="))
    text = trimmed(text);
  auto first = take_number(text);
  auto last = take_word(text, "-") ? take_number(text) : std::nullopt;
  if (!first || !last || *first > *last || !take_word(text, "/"))
    return {};
  auto size = whole_number(text);
  if (size ? *last >= *size : text != "*")
    return {};
  return ContentRange{*first, *last + 1, size};
}

} // namespace

Fault Version::compare(const Version &other) const {
  // Mirrors of one version may differ in their dates, but only a strong ETag vouches for that.
  if (etag != other.etag || !(is_strong() || last_modified == other.last_modified))
    return Fault::replaced;
  if (other.size && other.size != size)
    return Fault::other_size;
  return encoding && encoding != other.encoding ? Fault::other_encoding : Fault::none;
}

bool Answer::add(std::string_view line) {
  if (line.starts_with("HTTP/")) { // It may follow a 100 or a 103.
    *this = {};
    line = trimmed(line.substr(std::min(line.size(), line.find(' '))));
    status = int(take_number(line).value_or(0));
    version.encoding = "";
    return false;
  }
  if (trimmed(line).empty())
    return status >= kOk;
  head += line;
  std::size_t colon = std::min(line.find(':'), line.size() - 1);
  std::string name = lower_case(line.substr(0, colon));
  std::string_view value = trimmed(line.substr(colon + 1));
  if (name == "etag")
    version.etag = value;
  else if (name == "last-modified")
    version.last_modified = value;
  else if (name == "content-encoding")
    version.encoding = lower_case(value == "identity" ? "" : value);
  else if (name == "content-range")
    content_range_ = lower_case(value);
  else if (name == "content-length")
    content_length_ = value;
  else if (name == "transfer-encoding")
    chunked_ = lower_case(value).find("chunked") != std::string::npos;
  return false;
}

Fault Answer::locate() {
  auto length = chunked_ ? std::nullopt : whole_number(content_length_);
  counted = length.has_value();
  ranged = status != kOk || !content_range_.empty(); // Some servers send a range with status 200.
  if (status == kRangeNotSatisfiable) { // Even the first byte of an empty object is out of range.
    std::string_view told = content_range_;
    version.size = take_word(told, "bytes */") ? whole_number(told) : std::nullopt;
    end = 0;
    return Fault::other_range;
  }
  if (status != kOk && status != kPartialContent)
    return Fault::status;
  if (!ranged) {
    end = version.size = length;
    return length || chunked_ ? Fault::none : Fault::no_length;
  }
  auto range = parse_range(content_range_);
  if (!range || (length && *length != range->end - range->first))
    return Fault::senseless_range;
  first = range->first, end = range->end, version.size = range->size;
  return Fault::none;
}

} // namespace gds::remote
