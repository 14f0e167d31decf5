// The Python side of a call: the GIL, Ctrl-C, and objects as the core's plain values.
#pragma once

#include "caller.h"
#include "small_files.h"
#include "views.h"

#include <nanobind/nanobind.h>

namespace gds {

namespace nb = nanobind;

// Has the GIL again by the time that it is gone. Make it after whatever needs the GIL to end.
class PythonCaller final : public Caller {
public:
  ~PythonCaller() override { acquire_gil(); }

  void release_gil() override;
  bool has_let_go() const override { return thread_; }
  // Runs signal handlers and the hook for cancellation, now and then. Their error stays set.
  void check() override;
  void acquire_gil();
  // Calls Python with a writable memoryview. Its error stays set.
  void call_with(nb::handle function, std::span<std::byte> bytes);
  // For a temporary, which lasts for one call.
  Caller &self() { return *this; }

private:
  PyThreadState *thread_ = nullptr;
  Clock::time_point checked_;
  bool raised_ = false;
};

// `translate(cause, code, name)` gives a failure's exception, and `check_cancelled()` may raise.
void install_hooks(nb::callable translate, nb::callable check_cancelled);
void prepare_interpreter();

// Each is a buffer, or has an `address` and `nbytes`. The caller keeps them alive.
Views views_of(nb::handle views, bool writable);
// Of a C-contiguous array of int64, with three columns.
std::span<const Part> parts_of(nb::handle array);
std::span<std::byte> bytes_of(nb::handle buffer, bool writable);
std::string path_of(nb::handle text);
// A NumPy array that owns the bytes, or None.
nb::object array_of(Contents contents);

} // namespace gds
