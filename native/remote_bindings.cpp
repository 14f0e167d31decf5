#include "remote_bindings.h"

#include "curl.h"
#include "remote_checksums.h"
#include "remote_scheduler.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace gds::remote {
namespace {

using namespace nb::literals;
using Text = std::string;

// Python's hold on something that the loops share.
template <class T> struct Shared {
  std::shared_ptr<const T> pointer;
};

// Headers are bytes, and Latin-1 keeps any.
nb::object text_of(const Text &bytes) {
  return nb::steal(PyUnicode_DecodeLatin1(bytes.data(), Py_ssize_t(bytes.size()), nullptr));
}

Text bytes_in(nb::handle text) {
  if (text.is_none())
    return {};
  auto encoded = nb::cast<nb::bytes>(text.attr("encode")("latin-1"));
  return {encoded.c_str(), encoded.size()};
}

Version version_of(nb::handle version) {
  nb::object encoding = version.attr("encoding");
  return {nb::cast<std::uint64_t>(version.attr("size")), bytes_in(version.attr("etag")),
          bytes_in(version.attr("last_modified")),
          encoding.is_none() ? std::nullopt : std::optional(bytes_in(encoding))};
}

// A job, and the Python objects whose memory its requests use.
class PythonJob : Immovable {
public:
  PythonJob(nb::handle library, std::size_t cores, std::size_t most_in_flight, double timeout)
      : job_(std::make_unique<Job>(most_in_flight, timeout)) {
    curl(path_of(library).c_str());
    scheduler().prepare(cores);
  }
  ~PythonJob() {
    close();
    if (is_inherited()) // Threads that are gone may be waiting on it.
      std::ignore = job_.release();
  }

  std::uint64_t fetch(const Shared<Target> &target, nb::handle version, bool learns,
                      nb::handle views, Ring *ring, std::size_t staging_bytes, nb::handle array,
                      const std::vector<std::size_t> &bounds) {
    std::span<const Part> parts = parts_of(array);
    Memory memory{views_of(views, true), ring, staging_bytes};
    auto scatter = std::make_shared<Scatter>(version_of(version), learns, std::move(memory), parts);
    std::vector<std::unique_ptr<Request>> requests;
    for (std::size_t i = 1; i < bounds.size(); i++) {
      if (bounds[i - 1] >= bounds[i] || bounds[i] > parts.size())
        throw nb::value_error("bounds must rise, and lie within the parts");
      requests.push_back(std::make_unique<Fetch>(scatter, bounds[i - 1], bounds[i]));
    }
    filled_.append(nb::tuple(views));
    return job().add(std::move(requests), target.pointer);
  }

  std::uint64_t collect(const Shared<Target> &target, std::uint64_t offset, std::uint64_t nbytes,
                        std::size_t most_bytes, bool streams) {
    Text range = nbytes ? range_text(offset, offset + nbytes) : "";
    return add(std::make_unique<Collect>(range, most_bytes, streams), target);
  }

  std::uint64_t send(const Shared<Target> &target, Text method, nb::handle views, Ring *ring,
                     std::size_t staging_bytes) {
    Memory body{views_of(views, false), ring, staging_bytes};
    nb::tuple kept(views);
    std::uint64_t number = add(std::make_unique<Send>(std::move(method), std::move(body)), target);
    sent_[number] = std::move(kept);
    return number;
  }

  void repeat(std::uint64_t number, const Shared<Target> *target) {
    job().repeat(number, target ? target->pointer : nullptr);
  }

  nb::list wait(double seconds, std::optional<std::size_t> most_running) {
    std::vector<Report> reports = job().wait(PythonCaller().self(), seconds, most_running);
    nb::list told;
    for (Report &report : reports) {
      if (report.ended && report.fault == Fault::none)
        sent_.erase(report.request);
      told.append(nb::cast(std::move(report)));
    }
    return told;
  }

  void close() {
    if (!is_inherited())
      job_->close(PythonCaller().self());
    auto sent = std::exchange(sent_, {});
    filled_ = nb::list();
  }

  std::size_t unfinished() { return job().unfinished(); }
  bool is_inherited() const { return process_ != getpid(); }

private:
  Job &job() {
    if (is_inherited())
      throw Failure(Cause::inherited);
    return *job_;
  }

  std::uint64_t add(std::unique_ptr<Request> request, const Shared<Target> &target) {
    std::vector<std::unique_ptr<Request>> requests;
    requests.push_back(std::move(request));
    return job().add(std::move(requests), target.pointer);
  }

  std::unique_ptr<Job> job_;
  pid_t process_ = getpid();
  nb::list filled_;
  std::unordered_map<std::uint64_t, nb::object> sent_;
};

void bind_targets(nb::module_ &module) {
  nb::class_<Shared<Network>>(module, "Network")
      .def("__init__", [](Shared<Network> *self, Text server, Text proxy, Text no_proxy,
                          nb::handle ca_file, nb::handle ca_folder, bool verifies,
                          std::vector<Text> addresses) {
        Network network{std::move(server),  std::move(proxy), std::move(no_proxy), path_of(ca_file),
                        path_of(ca_folder), verifies,         std::move(addresses)};
        new (self) Shared<Network>{std::make_shared<Network>(std::move(network))};
      });
  nb::class_<Shared<Target>>(module, "Target")
      .def("__init__", [](Shared<Target> *self, const Shared<Network> &network, Text url,
                          std::vector<Text> headers, double seconds, std::uint64_t number) {
        constexpr double kYear = 365 * 24 * 3600;
        auto expires = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                          std::chrono::duration<double>(std::min(seconds, kYear)));
        Target target{network.pointer, std::move(url), std::move(headers), expires, number};
        new (self) Shared<Target>{std::make_shared<Target>(std::move(target))};
      });
}

void bind_reports(nb::module_ &module) {
  nb::enum_<Fault>(module, "Fault")
      .value("NONE", Fault::none)
      .value("EXPIRED", Fault::expired)
      .value("CURL", Fault::curl)
      .value("STATUS", Fault::status)
      .value("SENSELESS_RANGE", Fault::senseless_range)
      .value("NO_LENGTH", Fault::no_length)
      .value("OTHER_RANGE", Fault::other_range)
      .value("REPLACED", Fault::replaced)
      .value("OTHER_SIZE", Fault::other_size)
      .value("OTHER_ENCODING", Fault::other_encoding)
      .value("TOO_LONG", Fault::too_long)
      .value("TOO_SHORT", Fault::too_short)
      .value("UNWANTED", Fault::unwanted);
  nb::class_<Answer>(module, "Answer")
      .def_ro("status", &Answer::status)
      .def_ro("first", &Answer::first)
      .def_ro("end", &Answer::end)
      .def_ro("ranged", &Answer::ranged)
      .def_ro("counted", &Answer::counted)
      .def_prop_ro("size", [](Answer &answer) { return answer.version.size; })
      .def_prop_ro("encoding",
                   [](Answer &answer) { return text_of(answer.version.encoding.value_or("")); })
      .def_prop_ro("head", [](Answer &answer) { return text_of(answer.head); })
      .def_prop_ro("body",
                   [](Answer &answer) { return nb::bytes(answer.body.data(), answer.body.size()); })
      .def("compare", [](Answer &answer, nb::handle known) {
        return version_of(known).compare(answer.version);
      });
  nb::class_<Report>(module, "Report")
      .def_ro("request", &Report::request)
      .def_ro("target", &Report::target)
      .def_ro("ended", &Report::ended)
      .def_ro("fault", &Report::fault)
      .def_ro("code", &Report::code)
      .def_ro("words", &Report::words)
      .def_ro("progress", &Report::progress)
      .def_prop_ro("answer",
                   [](Report &report) { return report.answer ? &*report.answer : nullptr; })
      .def("take_bytes", [](Report &report) { return array_of(std::move(report.bytes)); });
}

void bind_laws(nb::module_ &module) {
  nb::class_<Level>(module, "Level")
      .def(nb::init())
      .def_prop_ro("value", &Level::value)
      .def("observe",
           [](Level &level, double bytes_per_second, double in_flight, double in_body,
              bool limiting) { level.observe({bytes_per_second, in_flight, in_body, limiting}); })
      .def("push_back", &Level::push_back);
  nb::class_<Hedging>(module, "Hedging")
      .def(nb::init())
      .def("count_request", &Hedging::count_request)
      .def("count_wait", &Hedging::count_wait)
      .def("count_body", &Hedging::count_body)
      .def("is_late", &Hedging::is_late)
      .def("is_prompt_since", &Hedging::is_prompt_since)
      .def("spend", &Hedging::spend);
}

// `os.environ` takes ten times as long to miss a name, which shows in the read of a small object.
nb::bytes environment_values(const std::vector<Text> &names) {
  Text values;
  for (const Text &name : names) {
    if (const char *value = std::getenv(name.c_str()))
      values.append("=").append(value);
    values += '\0';
  }
  return nb::bytes(values.data(), values.size());
}

std::vector<std::uint32_t> checksums_of(nb::handle bodies, Ring *ring, std::size_t staging_bytes,
                                        std::size_t workers) {
  std::vector<Memory> memories;
  for (nb::handle views : bodies)
    memories.push_back({views_of(views, false), ring, staging_bytes});
  return checksums(PythonCaller().self(), memories, workers);
}

} // namespace

void bind(nb::module_ &module) {
  bind_targets(module);
  bind_reports(module);
  bind_laws(module);
  nb::class_<PythonJob>(module, "Job")
      .def(nb::init<nb::handle, std::size_t, std::size_t, double>())
      .def("fetch", &PythonJob::fetch, "target"_a, "version"_a, "learns"_a, "views"_a,
           "ring"_a.none(), "staging_bytes"_a, "parts"_a, "bounds"_a)
      .def("collect", &PythonJob::collect)
      .def("send", &PythonJob::send, "target"_a, "method"_a, "views"_a, "ring"_a.none(),
           "staging_bytes"_a)
      .def("repeat", &PythonJob::repeat, "request"_a, "target"_a.none())
      .def("wait", &PythonJob::wait, "seconds"_a, "most_running"_a.none())
      .def("close", &PythonJob::close)
      .def_prop_ro("unfinished", &PythonJob::unfinished)
      .def_prop_ro("is_inherited", &PythonJob::is_inherited);
  module.def("environment_values", environment_values);
  module.def("crc32c", checksums_of, "bodies"_a, "ring"_a.none(), "staging_bytes"_a, "workers"_a);
}

} // namespace gds::remote
