// libcurl, as one table of functions and the numbers of its stable interface.
#pragma once

#include "library.h"

#include <cstdint>

namespace gds::remote {

struct TextList;

struct Curl {
  using Easy = struct OpaqueEasy *;
  using Multi = struct OpaqueMulti *;

  enum Option : std::uint16_t {
    kNoBody = 44,
    kUpload = 46,
    kVerifyPeer = 64,
    kVerifyHost = 81,
    kHttpVersion = 84,
    kBufferSize = 98,
    kNoSignal = 99,
    kProtocols = 181,
    kPathAsIs = 234,
    kHideConnectHeaders = 265,
    kUploadBufferSize = 280,
    kWriteData = 10001,
    kUrl = 10002,
    kProxy = 10004,
    kRange = 10007,
    kReadData = 10009,
    kHeaders = 10023,
    kHeaderData = 10029,
    kMethod = 10036,
    kCaFile = 10065,
    kCaFolder = 10097,
    kPrivate = 10103,
    kSeekData = 10168,
    kNoProxy = 10177,
    kResolve = 10203,
    kWriteFunction = 20011,
    kReadFunction = 20012,
    kHeaderFunction = 20079,
    kSeekFunction = 20167,
    kUploadSize = 30115,
  };
  enum MultiOption : std::uint16_t {
    kMostConnections = 6,
    kSocketData = 10002,
    kTimerData = 10005,
    kSocketFunction = 20001,
    kTimerFunction = 20004,
  };
  static constexpr long kHttp11 = 2, kHttpAndHttps = 3, kGlobalDefault = 3;
  static constexpr int kOsErrno = 0x200019, kPrivateInfo = 0x100015;
  static constexpr int kFailedInit = 2, kCannotConnect = 7, kPartialFile = 18, kTimedOut = 28;
  static constexpr int kIn = 1, kOut = 2, kRemove = 4, kBroken = 4, kNoSocket = -1;
  static constexpr std::size_t kAbortRead = 0x10000000, kPauseWrite = 0x10000001;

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
  int (*pause)(Easy, int) = library["curl_easy_pause"];
  const char *(*describe)(int) = library["curl_easy_strerror"];
  void (*easy_cleanup)(Easy) = library["curl_easy_cleanup"];
  TextList *(*append)(TextList *, const char *) = library["curl_slist_append"];
  void (*free_list)(TextList *) = library["curl_slist_free_all"];
  Multi (*multi_init)() = library["curl_multi_init"];
  int (*multi_set)(Multi, int, ...) = library["curl_multi_setopt"];
  int (*add)(Multi, Easy) = library["curl_multi_add_handle"];
  int (*remove)(Multi, Easy) = library["curl_multi_remove_handle"];
  int (*act)(Multi, int, int, int *) = library["curl_multi_socket_action"];
  Message *(*next_message)(Multi, int *) = library["curl_multi_info_read"];
  int (*multi_cleanup)(Multi) = library["curl_multi_cleanup"];
  int initialised = global_init(kGlobalDefault);
};

// The first call names the library, and holds the GIL, so that no fork comes between.
inline const Curl &curl(const char *library = nullptr) {
  static const Curl loaded{Library(library)};
  return loaded;
}

} // namespace gds::remote
