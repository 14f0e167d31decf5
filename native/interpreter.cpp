#include "interpreter.h"

#include "failure.h"

#include <bit>
#include <cxxabi.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <unistd.h>

namespace gds {
namespace {

// With a nap and a piece on top, Ctrl-C is noticed within 50 ms.
constexpr std::chrono::milliseconds kBetweenChecks{35};

// They are kept for good.
nb::handle translate_hook, cancellation_hook;

void translate(const std::exception_ptr &thrown, void *) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure &failure) {
    if (PyErr_Occurred()) // Ctrl-C outranks a failure.
      return;
    try {
      nb::object error = translate_hook(failure.cause, failure.code, failure.name);
      PyErr_SetObject(error.type().ptr(), error.ptr());
    } catch (nb::python_error &error) {
      error.restore();
    }
  }
}

// At exit Python ends a daemon thread where it takes the GIL. That unwinding would abort the
// process at the first destructor, so the thread stays where it is.
template <class Call> void or_hang(Call call) {
  try {
    call();
  } catch (abi::__forced_unwind &) {
    for (;;)
      pause();
  }
}

nb::object owned(PyObject *made) {
  if (!made)
    throw nb::python_error();
  return nb::steal(made);
}

} // namespace

void PythonCaller::release_gil() {
  if (!thread_) {
    thread_ = PyEval_SaveThread();
    checked_ = Clock::now();
  }
}

void PythonCaller::acquire_gil() {
  if (thread_)
    or_hang([&] { PyEval_RestoreThread(std::exchange(thread_, nullptr)); });
}

void PythonCaller::check() {
  if (!raised_ && thread_ && Clock::now() - checked_ > kBetweenChecks) {
    acquire_gil();
    or_hang([&] {
      raised_ = PyErr_CheckSignals() || !nb::steal(PyObject_CallNoArgs(cancellation_hook.ptr()));
    });
    release_gil();
  }
  if (raised_)
    throw Failure(Cause::stopped);
}

void PythonCaller::call_with(nb::handle function, std::span<std::byte> bytes) {
  acquire_gil();
  nb::object view = owned(PyMemoryView_FromMemory(reinterpret_cast<char *>(bytes.data()),
                                                  Py_ssize_t(bytes.size()), PyBUF_WRITE));
  or_hang([&] { raised_ = !nb::steal(PyObject_CallOneArg(function.ptr(), view.ptr())); });
  check();
}

void install_hooks(nb::callable translate, nb::callable check_cancelled) {
  translate_hook = translate.release();
  cancellation_hook = check_cancelled.release();
}

void prepare_interpreter() {
  if (PyArray_ImportNumPyAPI() < 0)
    throw nb::python_error();
  nb::register_exception_translator(translate);
}

std::span<std::byte> bytes_of(nb::handle buffer, bool writable) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE))
    throw nb::python_error();
  std::span bytes(static_cast<std::byte *>(view.buf), view.len);
  PyBuffer_Release(&view);
  return bytes;
}

Views views_of(nb::handle views, bool writable) {
  Views found;
  for (nb::handle view : views) {
    if (PyObject_CheckBuffer(view.ptr())) {
      auto bytes = bytes_of(view, writable);
      found.add(bytes.data(), bytes.size());
    } else {
      found.add(std::bit_cast<std::byte *>(nb::cast<std::uintptr_t>(view.attr("address"))),
                nb::cast<std::size_t>(view.attr("nbytes")));
    }
  }
  return found;
}

std::span<const Part> parts_of(nb::handle array) {
  auto *rows = reinterpret_cast<PyArrayObject *>(array.ptr());
  if (!PyArray_Check(array.ptr()) || PyArray_TYPE(rows) != NPY_INT64 || PyArray_NDIM(rows) != 2 ||
      PyArray_DIM(rows, 1) != 3 || !PyArray_ISCARRAY_RO(rows))
    throw nb::type_error("parts are the rows of a contiguous array of int64, three in each");
  return {static_cast<const Part *>(PyArray_DATA(rows)), std::size_t(PyArray_DIM(rows, 0))};
}

std::string path_of(nb::handle text) {
  PyObject *encoded = nullptr;
  if (!PyUnicode_FSConverter(text.ptr(), static_cast<void *>(&encoded)))
    throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

nb::object array_of(Contents contents) {
  if (!contents.bytes)
    return nb::none();
  auto length = static_cast<npy_intp>(contents.nbytes);
  nb::object array = owned(PyArray_SimpleNewFromData(1, &length, NPY_UINT8, contents.bytes.get()));
  nb::object owner = owned(PyCapsule_New(contents.bytes.get(), nullptr, [](PyObject *capsule) {
    std::free(PyCapsule_GetPointer(capsule, nullptr));
  }));
  std::ignore = contents.bytes.release();
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject *>(array.ptr()), owner.release().ptr()))
    throw nb::python_error();
  return array;
}

} // namespace gds
