// One try at a request: an easy handle of libcurl's, and its callbacks.
#pragma once

#include "curl.h"
#include "remote_request.h"

namespace gds::remote {

class Attempt : Immovable {
public:
  // `rivals` are the attempts at the same request, of which this will be one.
  Attempt(Curl::Multi multi, Staging &staging, Request &request,
          const std::vector<std::unique_ptr<Attempt>> &rivals);
  ~Attempt();

  // Null for a handle that libcurl made for itself.
  static Attempt *of(Curl::Easy easy);

  Request &request() const { return request_; }
  bool is_accepted() const { return accepted_; }
  // A rival was accepted after it had begun, so it writes no more.
  bool has_lost() const { return lost_; }
  bool is_paused() const { return paused_; }
  void resume();
  void use_socket(int socket) { socket_ = socket; }

  // If so it is this loop that is behind, and not the server.
  bool has_unread_bytes() const;
  double silent_seconds(Clock::time_point now);
  // It says so only the second time, by when the server knows of all that are late.
  bool is_late(Clock::time_point now);
  // How it went, given libcurl's code.
  Report report(int code);

private:
  struct FreeList {
    void operator()(TextList *list) const { curl().free_list(list); }
  };
  struct FreeEasy {
    void operator()(Curl::Easy easy) const { curl().easy_cleanup(easy); }
  };
  using List = std::unique_ptr<TextList, FreeList>;

  template <auto Method, std::size_t Failed>
  static std::size_t callback(char *bytes, std::size_t, std::size_t nbytes, void *self) noexcept;
  static int on_seek(void *self, std::int64_t offset, int) noexcept;
  std::size_t on_header(std::span<std::byte> line);
  std::size_t on_body(std::span<std::byte> bytes);
  std::size_t on_upload(std::span<std::byte> out);

  template <class Value> void set(Curl::Option option, Value value);
  void describe_network(const Network &network);
  void describe_body(const Send &send);
  void set_moving(bool moving);
  void set_late(bool late);

  Curl::Multi multi_;
  Staging &staging_;
  Request &request_;
  const Send *send_;
  Server &server_;
  const std::vector<std::unique_ptr<Attempt>> &rivals_;
  List headers_, addresses_;
  std::unique_ptr<std::remove_pointer_t<Curl::Easy>, FreeEasy> easy_;

  Answer answer_;
  Fault fault_ = Fault::none;
  bool answered_ = false, accepted_ = false, lost_ = false, paused_ = false;
  bool has_enough_ = false, moving_ = false, late_ = false;
  std::uint64_t received_ = 0, sent_ = 0;
  int socket_ = -1, unsent_ = 0;
  const Clock::time_point started_ = Clock::now();
  Clock::time_point began_ = started_, progressed_ = started_; // `began_` moves to the body.
};

} // namespace gds::remote
