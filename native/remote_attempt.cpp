#include "remote_attempt.h"

#include "failure.h"
#include "remote_server.h"

#include <cstring>
#include <linux/sockios.h>
#include <sys/ioctl.h>

namespace gds::remote {
namespace {

// Each connection that sends has such a buffer. Those that receive share one.
constexpr long kSendBufferBytes = 256 << 10, kReceiveBufferBytes = 512 << 10;

const char *or_null(const std::string &text) { return text.empty() ? nullptr : text.c_str(); }

template <class List> void append(List &list, const std::string &text) {
  TextList *longer = curl().append(list.get(), text.c_str());
  if (!longer)
    throw std::bad_alloc();
  if (!list)
    list.reset(longer);
}

void require_curl(int code) {
  if (code)
    throw Failure(Cause::curl, code, curl().describe(code));
}

} // namespace

template <class Value> void Attempt::set(Curl::Option option, Value value) {
  require_curl(curl().set(easy_.get(), option, value));
}

template <auto Method, std::size_t Failed>
std::size_t Attempt::callback(char *bytes, std::size_t, std::size_t nbytes, void *self) noexcept {
  auto &attempt = *static_cast<Attempt *>(self);
  if (attempt.lost_ || attempt.request_.failure)
    return Failed;
  try {
    attempt.progressed_ = Clock::now();
    return (attempt.*Method)({reinterpret_cast<std::byte *>(bytes), nbytes});
  } catch (...) {
    attempt.request_.failure = std::current_exception();
    return Failed;
  }
}

Attempt::Attempt(Curl::Multi multi, Staging &staging, Request &request,
                 const std::vector<std::unique_ptr<Attempt>> &rivals)
    : multi_(multi), staging_(staging), request_(request), send_(dynamic_cast<Send *>(&request)),
      server_(*request.taken.server), rivals_(rivals), easy_(curl().easy_init()) {
  require_curl(easy_ ? 0 : Curl::kFailedInit);
  const Target &target = *request.taken.target;
  for (const std::string &header : target.headers)
    append(headers_, header);
  set(Curl::kPrivate, this);
  set(Curl::kUrl, target.url.c_str());
  set(Curl::kPathAsIs, 1L);
  set(Curl::kRange, or_null(request.range()));
  set(Curl::kNoSignal, 1L);
  set(Curl::kBufferSize, kReceiveBufferBytes);
  set(Curl::kHeaderFunction, callback<&Attempt::on_header, 0>), set(Curl::kHeaderData, this);
  set(Curl::kWriteFunction, callback<&Attempt::on_body, 0>), set(Curl::kWriteData, this);
  describe_network(*target.network);
  if (send_)
    describe_body(*send_);
  set(Curl::kHeaders, headers_.get());
  require_curl(curl().add(multi_, easy_.get()) ? Curl::kFailedInit : 0);
  for (const auto &rival : rivals)
    rival->set_late(false);
}

Attempt::~Attempt() {
  lost_ = true;
  curl().remove(multi_, easy_.get());
  set_moving(false), set_late(false);
}

void Attempt::describe_network(const Network &network) {
  set(Curl::kProtocols, Curl::kHttpAndHttps);
  set(Curl::kHttpVersion, Curl::kHttp11); // Many connections outrun one that is shared.
  set(Curl::kProxy, network.proxy.c_str());
  set(Curl::kNoProxy, network.no_proxy.c_str());
  set(Curl::kHideConnectHeaders, 1L);
  set(Curl::kCaFile, or_null(network.ca_file));
  set(Curl::kCaFolder, or_null(network.ca_folder));
  if (!network.verifies)
    set(Curl::kVerifyPeer, 0L), set(Curl::kVerifyHost, 0L);
  if (!network.addresses.empty()) {
    append(addresses_, network.addresses[server_.turn++ % network.addresses.size()]);
    set(Curl::kResolve, addresses_.get());
  }
}

void Attempt::describe_body(const Send &send) {
  if (send.method == "HEAD")
    return set(Curl::kNoBody, 1L);
  set(Curl::kMethod, send.method.c_str());
  if (!send.body.views.nbytes() && send.method != "PUT" && send.method != "POST")
    return;
  append(headers_, "Expect:"); // To ask first would cost a round trip.
  set(Curl::kUpload, 1L);
  set(Curl::kUploadSize, std::int64_t(send.body.views.nbytes()));
  set(Curl::kUploadBufferSize, kSendBufferBytes);
  set(Curl::kReadFunction, callback<&Attempt::on_upload, Curl::kAbortRead>);
  set(Curl::kReadData, this);
  set(Curl::kSeekFunction, on_seek), set(Curl::kSeekData, this);
}

Attempt *Attempt::of(Curl::Easy easy) {
  Attempt *attempt = nullptr;
  curl().get(easy, Curl::kPrivateInfo, &attempt);
  return attempt;
}

std::size_t Attempt::on_header(std::span<std::byte> line) {
  if (answered_ || !answer_.add({reinterpret_cast<char *>(line.data()), line.size()}))
    return line.size();
  answered_ = true;
  fault_ = request_.accept(answer_);
  if (fault_ != Fault::none) // The body of a refusal says why, and its connection is kept.
    return answer_.status / 100 == 2 && fault_ != Fault::status ? 0 : line.size();
  accepted_ = true;
  for (const auto &rival : rivals_)
    rival->lost_ = rival.get() != this;
  if (!sent_)
    server_.count_wait(started_, seconds_between(began_, progressed_));
  began_ = progressed_;
  set_moving(!send_);
  return line.size();
}

std::size_t Attempt::on_body(std::span<std::byte> bytes) {
  if (!accepted_)
    return keep_reply(answer_.body, bytes) ? bytes.size() : 0;
  std::uint64_t at = answer_.first + received_;
  if (answer_.end && at + bytes.size() > *answer_.end) {
    fault_ = Fault::too_long;
    return 0;
  }
  Request::Flow flow = request_.take(staging_, at, bytes);
  paused_ = flow == Request::Flow::pause;
  set_moving(!paused_ && request_.counted && !send_);
  if (paused_)
    return Curl::kPauseWrite;
  received_ += bytes.size(), server_.moved_bytes += bytes.size();
  has_enough_ = flow == Request::Flow::enough;
  return has_enough_ ? 0 : bytes.size();
}

std::size_t Attempt::on_upload(std::span<std::byte> out) {
  std::uint64_t left = send_->body.views.nbytes() - sent_;
  out = out.first(std::min<std::uint64_t>({out.size(), left, kSmallTransferBytes}));
  if (!out.empty())
    staging_.read(send_->body, sent_, out);
  sent_ += out.size(), server_.moved_bytes += out.size();
  set_moving(out.size() < left);
  return out.size();
}

// libcurl begins again if a connection that it had kept turns out to be closed.
int Attempt::on_seek(void *self, std::int64_t offset, int) noexcept {
  static_cast<Attempt *>(self)->sent_ = offset;
  return 0;
}

void Attempt::set_moving(bool moving) {
  if (moving != moving_)
    server_.moving += moving ? 1 : -1;
  moving_ = moving;
}

void Attempt::set_late(bool late) {
  if (late != late_)
    server_.late += late ? 1 : -1;
  late_ = late;
}

void Attempt::resume() {
  paused_ = false, progressed_ = Clock::now();
  curl().pause(easy_.get(), 0);
}

bool Attempt::has_unread_bytes() const {
  int unread = 0;
  return !ioctl(socket_, SIOCINQ, &unread) && unread > 0;
}

double Attempt::silent_seconds(Clock::time_point now) {
  // On a slow link the kernel takes long to send what it holds, which is progress too.
  if (int unsent = 0; sent_ && !ioctl(socket_, SIOCOUTQ, &unsent) && unsent != unsent_)
    unsent_ = unsent, progressed_ = now;
  return paused_ ? 0 : seconds_between(progressed_, now);
}

bool Attempt::is_late(Clock::time_point now) {
  bool was_late = late_;
  set_late(request_.can_hedge(accepted_) &&
           server_.is_late(rivals_.front()->started_, received_, seconds_between(began_, now),
                           silent_seconds(now)) &&
           !has_unread_bytes());
  return was_late && late_;
}

Report Attempt::report(int code) {
  Report report;
  if (fault_ == Fault::none && !has_enough_) {
    if (code || !answered_)
      fault_ = Fault::curl;
    else if (send_ ? sent_ < send_->body.views.nbytes()
                   : answer_.first + received_ < answer_.end.value_or(0))
      fault_ = Fault::too_short;
  }
  long os_code = 0;
  if (fault_ == Fault::curl) {
    report.code = code ? code : Curl::kPartialFile;
    curl().get(easy_.get(), Curl::kOsErrno, &os_code);
    bool has_own_words = code == Curl::kCannotConnect && os_code;
    report.words = has_own_words ? std::strerror(int(os_code)) : curl().describe(report.code);
  }
  // There may be no connection because the server has too many, or the process no descriptor left.
  if (answer_.status == 429 || answer_.status == 503 || report.code == Curl::kTimedOut ||
      report.code == Curl::kCannotConnect)
    server_.push_back();
  else if (fault_ == Fault::none)
    server_.count_body(received_, seconds_between(began_, progressed_));
  report.fault = fault_;
  if (answered_)
    report.answer = std::move(answer_);
  return report;
}

} // namespace gds::remote
