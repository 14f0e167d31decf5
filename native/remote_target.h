// Where a request goes, and how it gets there.
#pragma once

#include "caller.h"

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gds::remote {

// What all the URLs of one server share. A text is empty for none.
struct Network {
  std::string server; // Requests that agree in this share a level.
  std::string proxy, no_proxy, ca_file, ca_folder;
  bool verifies = true;
  // Entries for CURLOPT_RESOLVE, which new requests take in turn.
  std::vector<std::string> addresses;
};

struct Target {
  std::shared_ptr<const Network> network;
  std::string url;
  std::vector<std::string> headers;
  Clock::time_point expires; // No request starts with it after that.
  std::uint64_t number;      // Python's name for it
};

} // namespace gds::remote
