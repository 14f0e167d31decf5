// Keeps the loops out of libcurl while the process forks or exits.
#pragma once

#include "caller.h"

namespace gds::remote {

// A loop works only within this scope. A child would inherit the locks that it holds in OpenSSL,
// and at exit OpenSSL frees what it uses.
class Working : Immovable {
public:
  Working();
  ~Working();
};

// Call it once libcurl is loaded, and before a loop starts.
void watch_forks_and_exit();

} // namespace gds::remote
