#include "http.h"

#include "curl.h"
#include "failure.h"
#include "process.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <unistd.h>
#include <utility>

namespace gds {
namespace {

// The first call names the library, and holds the GIL, so that no fork comes between.
const Curl &curl(const char *library = nullptr) {
  static const Curl loaded{Library(library)};
  return loaded;
}

Failure curl_failure(int code) { return Failure(Cause::curl, code, curl().describe(code)); }

} // namespace

// libcurl's handles for one request at a time. They keep their sockets open.
class Connection : Immovable {
public:
  explicit Connection(std::string server) : server(std::move(server)) {}
  ~Connection() {
    curl().easy_cleanup(easy);
    curl().multi_cleanup(multi);
  }

  std::string server;
  Curl::Multi multi = curl().multi_init();
  Curl::Easy easy = curl().easy_init();
};

namespace {

class IdleConnections {
public:
  std::unique_ptr<Connection> take(const std::string &server) {
    std::unique_lock lock(mutex_);
    auto found = std::ranges::find(idle_, server, &Connection::server);
    if (found == idle_.end()) {
      lock.unlock();
      return std::make_unique<Connection>(server);
    }
    auto connection = std::move(*found);
    idle_.erase(found);
    return connection;
  }

  void keep(std::unique_ptr<Connection> connection) {
    constexpr std::size_t kMostIdle = 64;
    std::scoped_lock lock(mutex_);
    idle_.push_front(std::move(connection));
    if (idle_.size() > kMostIdle)
      idle_.pop_back();
  }

private:
  std::mutex mutex_;
  std::deque<std::unique_ptr<Connection>> idle_;
};

const PerProcess<IdleConnections> connections;

} // namespace

Response::Response(Caller &caller, const Request &request)
    : process_(getpid()), timeout_(request.timeout_seconds) {
  curl(request.library.c_str());
  caller.release_gil();
  try {
    start(request);
    receive(caller, [&] { return !early_.empty(); });
    if (early_.empty() && result_)
      fail();
    curl().get(connection_->easy, Curl::kResponseCode, &status_);
  } catch (...) {
    close();
    throw;
  }
}

Response::~Response() { close(); }

void Response::start(const Request &request) {
  connection_ = connections->take(request.server);
  if (!connection_->multi || !connection_->easy) {
    connection_.reset();
    throw curl_failure(Curl::kFailedInit);
  }
  for (const std::string &header : request.headers) {
    HeaderList *longer = curl().append(request_headers_, header.c_str());
    request_headers_ = longer ? longer : throw std::bad_alloc();
  }
  auto set = [&](Curl::Option option, auto value) {
    if (int code = curl().set(connection_->easy, option, value))
      throw curl_failure(code);
  };
  auto or_null = [](const std::string &text) { return text.empty() ? nullptr : text.c_str(); };
  set(Curl::kUrl, request.url.c_str());
  set(Curl::kPathAsIs, 1L);
  set(Curl::kHeaders, request_headers_);
  set(Curl::kProtocols, Curl::kHttpAndHttps);
  set(Curl::kHttpVersion, Curl::kHttp11); // Many connections outrun one that is shared.
  set(Curl::kProxy, request.proxy.c_str());
  set(Curl::kNoProxy, request.no_proxy.c_str());
  set(Curl::kCaFile, or_null(request.ca_file));
  set(Curl::kCaFolder, or_null(request.ca_folder));
  set(Curl::kNoSignal, 1L);
  set(Curl::kBufferSize, 256L << 10);
  set(Curl::kHeaderFunction, on_header), set(Curl::kHeaderData, this);
  set(Curl::kWriteFunction, on_body), set(Curl::kWriteData, this);
  if (curl().add(connection_->multi, connection_->easy))
    throw curl_failure(Curl::kFailedInit);
}

std::size_t Response::read(Caller &caller, std::span<std::byte> out) {
  if (!connection_ || process_ != getpid())
    throw curl_failure(Curl::kPartialFile);
  std::size_t at_hand = std::min(out.size(), early_.size() - early_taken_);
  std::copy_n(early_.data() + early_taken_, at_hand, out.data());
  early_taken_ += at_hand;
  if (early_taken_ == early_.size())
    early_.clear(), early_taken_ = 0;
  wanted_ = out.subspan(at_hand);
  try {
    receive(caller, [&] { return wanted_.empty(); });
    if (!wanted_.empty() && result_)
      fail();
    return out.size() - std::exchange(wanted_, {}).size();
  } catch (...) {
    close(); // Nothing may write to `out` later.
    throw;
  }
}

void Response::close() {
  if (process_ != getpid()) // Even to end it would be to speak on the parent's socket.
    std::ignore = connection_.release();
  if (connection_) {
    curl().remove(connection_->multi, connection_->easy);
    curl().easy_reset(connection_->easy);
    connections->keep(std::move(connection_));
  }
  curl().free_list(std::exchange(request_headers_, nullptr));
}

template <class Done> void Response::receive(Caller &caller, Done done) {
  for (auto progressed = Clock::now(); !ended_ && !done();) {
    caller.release_gil();
    caller.check();
    int running = 0, code = 0;
    std::size_t before = arrivals_;
    if (curl().perform(connection_->multi, &running))
      throw curl_failure(Curl::kFailedInit);
    if (!running) {
      Curl::Message *message = curl().next_message(connection_->multi, &running);
      ended_ = true, result_ = message ? message->result : Curl::kFailedInit;
    } else if (arrivals_ != before) {
      progressed = Clock::now();
    } else if (timeout_.count() > 0 && Clock::now() - progressed > timeout_) {
      throw curl_failure(Curl::kTimedOut);
    } else if (curl().poll(connection_->multi, nullptr, 0, kNap.count(), &code)) {
      throw curl_failure(Curl::kFailedInit);
    }
  }
}

void Response::fail() const {
  long code = 0;
  curl().get(connection_->easy, Curl::kOsErrno, &code);
  if (result_ == Curl::kCannotConnect && code)
    throw Failure(Cause::curl, result_, std::strerror(static_cast<int>(code)));
  throw curl_failure(result_);
}

// Any other count than `nbytes` makes libcurl fail the request.
std::size_t Response::on_header(char *line, std::size_t, std::size_t nbytes, void *self) noexcept
    try {
  auto &response = *static_cast<Response *>(self);
  response.arrivals_++;
  if (std::string_view(line, nbytes).starts_with("HTTP/")) // after a 103
    response.header_lines_.clear();
  else
    response.header_lines_.emplace_back(line, nbytes);
  return nbytes;
} catch (const std::bad_alloc &) {
  return 0;
}

std::size_t Response::on_body(char *bytes, std::size_t, std::size_t nbytes, void *self) noexcept
    try {
  auto &response = *static_cast<Response *>(self);
  response.arrivals_++;
  auto arrived = std::as_bytes(std::span(bytes, nbytes));
  std::size_t share = std::min(nbytes, response.wanted_.size());
  std::copy_n(arrived.data(), share, response.wanted_.data());
  response.wanted_ = response.wanted_.subspan(share);
  arrived = arrived.subspan(share);
  response.early_.insert(response.early_.end(), arrived.begin(), arrived.end());
  return nbytes;
} catch (const std::bad_alloc &) {
  return 0;
}

} // namespace gds
