// libcurl, as one table of functions and the numbers of its stable interface.
#pragma once

#include "library.h"

#include <cstdint>

namespace gds {

struct HeaderList;

struct Curl {
  using Easy = struct OpaqueEasy *;
  using Multi = struct OpaqueMulti *;

  enum Option : std::uint16_t {
    kHttpVersion = 84,
    kBufferSize = 98,
    kNoSignal = 99,
    kProtocols = 181,
    kPathAsIs = 234,
    kWriteData = 10001,
    kUrl = 10002,
    kProxy = 10004,
    kHeaders = 10023,
    kHeaderData = 10029,
    kCaFile = 10065,
    kCaFolder = 10097,
    kNoProxy = 10177,
    kWriteFunction = 20011,
    kHeaderFunction = 20079,
  };
  static constexpr long kHttp11 = 2, kHttpAndHttps = 3, kGlobalDefault = 3;
  static constexpr int kResponseCode = 0x200002, kOsErrno = 0x200019;
  static constexpr int kFailedInit = 2, kCannotConnect = 7, kPartialFile = 18, kTimedOut = 28;

  struct Message {
    int kind;
    Easy easy;
    int result;
  };

  Library library;
  int (*global_init)(long) = library["curl_global_init"];
  Easy (*easy_init)() = library["curl_easy_init"];
  int (*set)(Easy, int, ...) = library["curl_easy_setopt"];
  int (*get)(Easy, int, ...) = library["curl_easy_getinfo"];
  const char *(*describe)(int) = library["curl_easy_strerror"];
  void (*easy_reset)(Easy) = library["curl_easy_reset"];
  void (*easy_cleanup)(Easy) = library["curl_easy_cleanup"];
  HeaderList *(*append)(HeaderList *, const char *) = library["curl_slist_append"];
  void (*free_list)(HeaderList *) = library["curl_slist_free_all"];
  Multi (*multi_init)() = library["curl_multi_init"];
  int (*add)(Multi, Easy) = library["curl_multi_add_handle"];
  int (*remove)(Multi, Easy) = library["curl_multi_remove_handle"];
  int (*perform)(Multi, int *) = library["curl_multi_perform"];
  int (*poll)(Multi, void *, unsigned, int, int *) = library["curl_multi_poll"];
  Message *(*next_message)(Multi, int *) = library["curl_multi_info_read"];
  int (*multi_cleanup)(Multi) = library["curl_multi_cleanup"];
  int initialised = global_init(kGlobalDefault);
};

} // namespace gds
