// gds_store._core. gds_store/_core.pyi says what each name does.
#include "block_bindings.h"
#include "categories.h"
#include "interpreter.h"
#include "io.h"
#include "move.h"
#include "opening.h"
#include "pages.h"
#include "remote_bindings.h"
#include "shuffle.h"

#include <bit>
#include <deque>
#include <functional>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

namespace gds {
namespace {

using namespace nb::literals;

template <class Handle> Handle handle(std::uintptr_t value) { return std::bit_cast<Handle>(value); }

std::int64_t nanoseconds(const timespec &time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// A method of a file that moves no bytes.
template <class Call> auto on_file(File &file, Call call) {
  PythonCaller caller;
  if (!file.prompt())
    caller.release_gil();
  return std::invoke(call, file);
}

nb::object open_or_read(nb::handle text, std::uint64_t offset, std::optional<std::uint64_t> size,
                        std::size_t most_bytes) {
  std::string path = path_of(text);
  PythonCaller caller;
  std::unique_ptr<File> file = open_file(caller, path);
  Contents contents = read_small(caller, *file, offset, size, most_bytes);
  if (contents.bytes) {
    if (!file->prompt())
      caller.release_gil();
    file->close();
  }
  caller.acquire_gil();
  return contents.bytes ? array_of(std::move(contents)) : nb::cast(std::move(file));
}

std::vector<std::string> paths_of(nb::handle texts) {
  std::vector<std::string> paths;
  for (nb::handle text : texts)
    paths.push_back(path_of(text));
  return paths;
}

nb::list open_files(nb::handle texts) {
  constexpr std::size_t kBriefFiles = 32;
  std::vector<std::string> paths = paths_of(texts);
  std::vector<std::unique_ptr<File>> files(paths.size());
  std::vector<int> codes(paths.size());
  PythonCaller caller;
  if (paths.size() > kBriefFiles)
    caller.release_gil();
  for (std::size_t i = 0; i < paths.size(); i++) {
    try {
      files[i] = open_file(caller, paths[i]);
    } catch (const Failure &failure) {
      codes[i] = failure.cause == Cause::system ? failure.code : EINVAL;
    }
  }
  caller.acquire_gil();
  nb::list found;
  for (std::size_t i = 0; i < paths.size(); i++)
    found.append(files[i] ? nb::cast(std::move(files[i])) : nb::int_(codes[i]));
  return found;
}

nb::list read_files(nb::handle directory, nb::handle texts, std::size_t most_bytes,
                    std::size_t workers) {
  std::string root = path_of(directory);
  std::vector<std::string> names = paths_of(texts);
  std::vector<Contents> found =
      read_small_files(PythonCaller().self(), root, names, most_bytes, workers);
  nb::list arrays;
  for (Contents &contents : found)
    arrays.append(array_of(std::move(contents)));
  return arrays;
}

int move_extents(const nb::list &described, nb::handle views, Ring *ring, bool write,
                 std::size_t workers, std::size_t piece_bytes, std::size_t staging_bytes) {
  std::vector<Extent> extents;
  std::deque<Views> memories;
  for (nb::handle row : described) {
    nb::object place = row[0];
    Extent extent{.parts = parts_of(nb::object(row[1])),
                  .access = nb::cast<Access>(row[2]),
                  .expendable = nb::cast<bool>(row[3])};
    if (nb::isinstance<nb::list>(place))
      extent.memory = &memories.emplace_back(views_of(place, write));
    else if (write)
      extent.fd = nb::cast<int>(place);
    else
      extent.fd = (extent.file = &nb::cast<File &>(place))->fd();
    extents.push_back(extent);
  }
  Views memory = views_of(views, !write);
  Direction direction = write ? Direction::write : Direction::read;
  PythonCaller caller;
  return move(caller, {extents, memory, ring, direction, workers, piece_bytes, staging_bytes});
}

void move_registered(const nb::list &described, nb::handle views, std::uintptr_t context,
                     bool write, std::size_t workers, std::size_t piece_bytes) {
  std::vector<Extent> extents;
  for (nb::handle row : described)
    extents.push_back({.parts = parts_of(nb::object(row[2])),
                       .fd = nb::cast<int>(row[1]),
                       .registration = &nb::cast<Registration &>(row[0])});
  Views memory = views_of(views, !write);
  Direction direction = write ? Direction::write : Direction::read;
  move_by_cufile(PythonCaller().self(),
                 {extents, memory, nullptr, direction, workers, piece_bytes, 0},
                 handle<Context>(context));
}

void fill(nb::handle views, nb::handle data, Ring *ring, std::size_t staging_bytes) {
  Views memory = views_of(views, true), source;
  std::span bytes = bytes_of(data, false);
  source.add(bytes.data(), bytes.size());
  Part whole{0, 0, bytes.size()};
  Extent extent{.parts = {&whole, 1}, .memory = &source};
  PythonCaller caller;
  move(caller, {{&extent, 1}, memory, ring, Direction::read, 1, kSlotBytes, staging_bytes});
}

void lend_slot(Ring &ring, nb::handle views, bool write, std::size_t staging_bytes,
               const nb::callable &work) {
  Views memory = views_of(views, !write);
  Part whole{0, 0, memory.nbytes()};
  if (whole.nbytes > kSlotBytes)
    throw nb::value_error("the views are larger than a slot");
  PythonCaller caller;
  Direction direction = write ? Direction::write : Direction::read;
  Lanes slot(caller, ring, {direction, kSlotBytes, whole.nbytes, staging_bytes, true});
  std::byte *staged = slot.wait(0);
  auto copy = [&] {
    caller.release_gil();
    slot.copy(0, staged, {&whole, 1}, memory);
    slot.wait(0);
  };
  if (write)
    copy();
  caller.call_with(work, {staged, whole.nbytes});
  if (!write)
    copy();
}

// The driver may take long to pin memory, and may wait for the GPU to unpin it.
class PinnedWithoutGil : Immovable {
public:
  PinnedWithoutGil(std::uintptr_t context, std::size_t nbytes, int numa_node) {
    PythonCaller caller;
    caller.release_gil();
    memory_ = std::make_unique<Pinned>(handle<Context>(context), nbytes, numa_node);
  }
  ~PinnedWithoutGil() {
    PythonCaller caller;
    caller.release_gil();
    memory_.reset();
  }

  std::uintptr_t address() const { return number(memory_->address()); }

private:
  std::unique_ptr<Pinned> memory_;
};

RingSettings settings_of(nb::handle settings) {
  auto get = [&](const char *name) { return nb::cast<std::size_t>(settings.attr(name)); };
  return {.piece_bytes = get("piece_bytes"),
          .lanes = get("lanes"),
          .streams = get("streams"),
          .workers = get("workers"),
          .sleeps = nb::cast<std::string>(settings.attr("wait")) == "sleep",
          .batching = {get("batch_from"), get("batch_copies")}};
}

void bind_files(nb::module_ &module) {
  nb::class_<File>(module, "File")
      .def(
          nb::new_([](nb::handle text) { return open_file(PythonCaller().self(), path_of(text)); }))
      .def_prop_ro("fd", &File::fd)
      .def_prop_ro("size", &File::size)
      .def_prop_ro("registration", &File::registration)
      .def_prop_ro("device", [](File &file) { return file.status().st_dev; })
      .def_prop_ro("inode", [](File &file) { return file.status().st_ino; })
      .def_prop_ro("modified_ns", [](File &file) { return nanoseconds(file.status().st_mtim); })
      .def_prop_ro("changed_ns", [](File &file) { return nanoseconds(file.status().st_ctim); })
      .def("refresh", [](File &file) { on_file(file, &File::refresh); })
      .def("verify", [](File &file) { on_file(file, &File::verify); })
      .def("close", [](File &file) { on_file(file, &File::close); })
      .def("invalidate", &File::invalidate)
      .def("can_look", [](File &file) { return on_file(file, &File::can_look); })
      .def("holds",
           [](File &file, std::uint64_t offset) {
             return on_file(file, [&](File &) { return file.holds(offset); });
           })
      .def("holds_all", [](File &file, nb::handle array) {
        return on_file(file, [parts = parts_of(array)](File &it) { return it.holds_all(parts); });
      });
  module.def("open_files", open_files);
  module.def("open_or_read", open_or_read, "path"_a, "offset"_a, "size"_a.none(), "most_bytes"_a);
  module.def("read_files", read_files);
  module.def("aio_workers", [] { return aio_workers(PythonCaller().self()); });
  module.def("move", move_extents, "extents"_a, "views"_a, "ring"_a.none(), "write"_a, "workers"_a,
             "piece_bytes"_a, "staging_bytes"_a);
  module.def("fill", fill, "views"_a, "data"_a, "ring"_a.none(), "staging_bytes"_a);
  module.def("taken", [] { return stages_taken() + aio_contexts_taken(); });
}

void bind_gpus(nb::module_ &module) {
  module.def("exchange_context", [](std::uintptr_t context) {
    return number(exchange_context(handle<Context>(context)));
  });
  module.def("wait_for_stream", [](std::uintptr_t context, std::uintptr_t stream) {
    wait_for_stream(PythonCaller().self(), handle<Context>(context), handle<Stream>(stream));
  });
  module.def("exchange_capture_mode", exchange_capture_mode);
  module.attr("RELAXED_CAPTURE") = Driver::kCaptureRelaxed;
  nb::class_<PinnedWithoutGil>(module, "Pinned")
      .def(nb::init<std::uintptr_t, std::size_t, int>())
      .def_prop_ro("address", &PinnedWithoutGil::address);
  nb::class_<Mark>(module, "Mark")
      .def("__init__",
           [](Mark *self, std::uintptr_t context, std::uintptr_t stream) {
             new (self) Mark(handle<Context>(context), handle<Stream>(stream));
           })
      .def("has_passed", &Mark::has_passed)
      .def("wait", [](const Mark &mark) { mark.wait(PythonCaller().self()); });
  nb::class_<Ring>(module, "Ring")
      .def("__init__",
           [](Ring *self, std::uintptr_t context, nb::handle settings, int numa_node,
              std::vector<int> cpus) {
             new (self)
                 Ring(handle<Context>(context), settings_of(settings), numa_node, std::move(cpus));
           })
      .def("close", &Ring::close)
      .def_prop_ro("pinned_bytes", &Ring::pinned_bytes)
      .def_prop_ro("taken", &Ring::taken)
      .def("lend", lend_slot)
      .def("copy", [](Ring &ring, nb::handle to, nb::handle from, nb::handle array,
                      std::uintptr_t context) {
        Views target = views_of(to, true), source = views_of(from, false);
        auto peer = handle<Context>(context);
        ring.copy(PythonCaller().self(), target, source, parts_of(array), Direction::read,
                  peer == ring.context() ? nullptr : peer);
      });
}

void bind_cufile(nb::module_ &module) {
  nb::class_<Registration>(module, "Registration")
      .def(nb::init())
      .def("open_to_read",
           [](Registration &self, int fd, std::uintptr_t context) {
             PythonCaller caller;
             caller.release_gil();
             Current current(handle<Context>(context));
             self.open(fd, Direction::read);
           })
      .def("close", &Registration::close);
  nb::class_<ReusedMemory>(module, "ReusedMemory")
      .def(
          "__init__",
          [](ReusedMemory *self, std::uintptr_t address, std::size_t nbytes, nb::handle) {
            new (self) ReusedMemory(handle<std::byte *>(address), nbytes);
          },
          nb::keep_alive<1, 4>());
  module.def("move_by_cufile", move_registered);
}

} // namespace
} // namespace gds

NB_MODULE(_core, module) {
  using namespace gds;
  nb::set_leak_warnings(false); // Rings are kept for good.
  prepare_interpreter();
  nb::enum_<Cause>(module, "Cause")
      .value("SYSTEM", Cause::system)
      .value("IRREGULAR", Cause::irregular)
      .value("SIZELESS", Cause::sizeless)
      .value("SHRANK", Cause::shrank)
      .value("MODIFIED", Cause::modified)
      .value("CUDA", Cause::cuda)
      .value("PINNING", Cause::pinning)
      .value("CAPTURED", Cause::captured)
      .value("CURL", Cause::curl)
      .value("CUFILE", Cause::cufile)
      .value("NAMELESS", Cause::nameless)
      .value("INHERITED", Cause::inherited)
      .value("STOPPED", Cause::stopped);
  nb::enum_<Access>(module, "Access")
      .value("BUFFERED", Access::buffered)
      .value("DIRECT", Access::direct)
      .value("DIRECT_UNLESS_CACHED", Access::direct_unless_cached);
  module.attr("SLOT_BYTES") = kSlotBytes;
  module.def("install_hooks", install_hooks);
  bind_blocks(module);
  bind_categories(module);
  bind_cufile(module);
  bind_files(module);
  bind_gpus(module);
  bind_shuffle(module);
  remote::bind(module);
}
