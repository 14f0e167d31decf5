// Contexts, points in streams, and copies.
#pragma once

#include "caller.h"
#include "driver.h"

#include <sys/types.h>
#include <vector>

namespace gds {

// Makes a context current, and returns the one that was.
Context exchange_context(Context context);

// A scope in which a context is the thread's.
class Current : Immovable {
public:
  explicit Current(Context context) : context_(context), previous_(exchange_context(context)) {}
  ~Current() {
    if (previous_ != context_)
      driver().set_context(previous_);
  }

private:
  Context context_, previous_;
};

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
void wait_for_device(Caller &caller, Context context);
// For copies of our own, which end soon.
void wait_for_copies(Caller &caller, Event event);

// Copies that do not depend on each other.
class Copies {
public:
  void add(std::byte *to, std::byte *from, std::size_t nbytes);
  // Queues them, and forgets them.
  void submit(Stream stream);

private:
  std::vector<std::byte *> to_, from_;
  std::vector<std::size_t> sizes_;
};

} // namespace gds
