// GET requests by libcurl. What an answer means is for Python to say.
#pragma once

#include "caller.h"

#include <memory>
#include <span>
#include <string>
#include <sys/types.h>
#include <vector>

namespace gds {

struct Request {
  std::string library; // libcurl's path; the first request's holds for the process
  std::string url;
  std::vector<std::string> headers;
  std::string server; // Requests that agree in this take up each other's connections.
  std::string proxy, no_proxy, ca_file, ca_folder; // empty for none
  double timeout_seconds = 0;                      // without progress; 0 for no limit
};

class Connection;

// One thread at a time takes the body, in order.
class Response : Immovable {
public:
  Response(Caller &caller, const Request &request);
  ~Response();

  long status() const { return status_; }
  const std::vector<std::string> &header_lines() const { return header_lines_; }

  // Fills all of `out`, unless the body ends as it should before that.
  std::size_t read(Caller &caller, std::span<std::byte> out);
  // The connection is kept only if the whole body has arrived.
  void close();

private:
  static std::size_t on_header(char *line, std::size_t, std::size_t nbytes, void *self) noexcept;
  static std::size_t on_body(char *bytes, std::size_t, std::size_t nbytes, void *self) noexcept;
  void start(const Request &request);
  template <class Done> void receive(Caller &caller, Done done);
  [[noreturn]] void fail() const;

  std::unique_ptr<Connection> connection_;
  struct HeaderList *request_headers_ = nullptr;
  pid_t process_;
  std::chrono::duration<double> timeout_;
  long status_ = 0;
  std::vector<std::string> header_lines_;
  std::span<std::byte> wanted_;
  std::vector<std::byte> early_; // what arrived before it was asked for
  std::size_t early_taken_ = 0, arrivals_ = 0;
  bool ended_ = false;
  int result_ = 0;
};

} // namespace gds
