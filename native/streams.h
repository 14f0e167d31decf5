// Contexts, points in streams, and copies.
#pragma once

#include "caller.h"
#include "driver.h"

#include <sys/types.h>
#include <vector>

namespace gds {

// Makes a context current, and returns the one that was.
Context exchange_context(Context context);
// Sets how the thread's calls bear on graph captures, and returns how they did.
int exchange_capture_mode(int mode);

// A scope in which a context is the thread's. Its queries, waits and allocations are no concern of
// any graph that is being captured, which by default they would spoil.
class Current : Immovable {
public:
  explicit Current(Context context);
  ~Current();

private:
  Context context_, previous_;
  int capture_mode_;
};

// `Current` for a destructor. Whether the call could be made, and returned 0.
template <class Call> bool undo_in(Context context, Call call) noexcept try {
  Current current(context);
  return !call();
} catch (const std::exception &) {
  return false;
}

// The work that a stream holds now. Any thread may wait for it later.
class Mark : Immovable {
public:
  // `context` says whose default streams are meant.
  Mark(Context context, Stream stream);
  ~Mark();

  bool has_passed() const;
  // That work is the user's and may take any time, so this wait can be interrupted.
  void wait(Caller &caller) const;

private:
  Context context_;
  Event event_ = nullptr;
  pid_t process_;
};

void wait_for_stream(Caller &caller, Context context, Stream stream);

// These two are for copies of our own, which end soon. An event may be one that sleeps.
void wait_for_copies(Caller &caller, Event event);
void wait_for_copies(Caller &caller, Stream stream);
// While an error is on its way. If this fails too the context is broken, and copies no more.
void settle(Caller &caller, Stream stream);

// How many copies go into one call of the driver. With a `most` of 0 each has a call of its own.
struct Batching {
  std::size_t fewest, most;
};

// Copies that do not depend on each other, of pinned memory and of one GPU's.
class Copies {
public:
  explicit Copies(Batching batching) : batching_(batching) {}

  void add(std::byte *to, std::byte *from, std::size_t nbytes);
  // Queues them, and forgets them.
  void submit(Stream stream);

private:
  bool submit_batch(std::size_t first, std::size_t count, Stream stream);

  Batching batching_;
  std::vector<std::byte *> to_, from_;
  std::vector<std::size_t> sizes_;
};

} // namespace gds
