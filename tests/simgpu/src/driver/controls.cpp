// Call counts, injected faults and the streams' delay.
#include "driver.h"

#include <condition_variable>
#include <map>

namespace {

struct CallSite {
  long count = 0, skip = 0, times = 0;
  int error = 0;
};

auto &sites = *new std::map<std::string, CallSite>;
const long initial_delay = getenv("SIMGPU_DELAY_US") ? atol(getenv("SIMGPU_DELAY_US")) : 0;
std::atomic<long> delay{initial_delay};
std::atomic<bool> host_pointers{true};
size_t held_from; // 0 if no copy is held
std::atomic<long> held;
auto &released = *new std::condition_variable;

CallSite &call_site(const std::string &name, Lock &) {
  return sites[name.substr(0, name.find("_v"))];
}

} // namespace

int simCall(const char *name) {
  Lock lock(mutex);
  CallSite &site = call_site(name, lock);
  site.count++;
  if (!site.times || site.skip-- > 0)
    return 0;
  site.times--;
  return site.error;
}

long simCount(const char *name) {
  Lock lock(mutex);
  return call_site(name, lock).count;
}

void simFail(const char *name, int code, long skip, long times) {
  Lock lock(mutex);
  CallSite &site = call_site(name, lock);
  site = {site.count, skip, times, code};
}

void simFault(CUcontext context, CUresult error) { context->fault = error; }

long delay_us() { return delay; }
long simSetDelayUs(long microseconds) { return delay.exchange(microseconds); }

bool has_host_pointers() { return host_pointers; }
long simSetHostPointers(long usable) { return host_pointers.exchange(usable); }

std::atomic<long> spinning_waits;
long simSpinningWaits() { return spinning_waits; }

void wait_while_held(size_t size) {
  Lock lock(mutex);
  held++;
  released.wait(lock, [=] { return !held_from || size < held_from; });
  held--;
}

void simHoldCopies(size_t from_size) {
  Lock lock(mutex);
  held_from = from_size;
  released.notify_all();
}

long simHeldCopies() {
  Lock lock(mutex);
  return held;
}

void simResetDriver() {
  delay = initial_delay;
  host_pointers = true;
  simHoldCopies(0);
  Lock lock(mutex);
  for (auto &[name, site] : sites)
    site = {site.count};
}
