#include "block_bindings.h"

#include "blocks.h"
#include "crc32c.h"
#include "interpreter.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace gds {
namespace {

using Names = std::vector<std::string>;

std::vector<int> move_block_files(nb::handle directory, Names names,
                                  const std::vector<nb::bytes> &trailers, nb::handle views,
                                  nb::handle rows, const std::vector<std::size_t> &bounds,
                                  Ring *ring, bool write, bool cufile, bool verify, Access access,
                                  std::uint64_t seal, std::size_t workers,
                                  std::size_t staging_bytes) {
  std::span<const Part> parts = parts_of(rows);
  if (trailers.size() != names.size() || bounds.size() != names.size() + 1 ||
      !std::ranges::is_sorted(bounds) || bounds.back() > parts.size())
    throw nb::value_error("each name needs a trailer, and two bounds within the parts");
  BlockBatch batch{.directory = path_of(directory),
                   .files = {},
                   .memory = views_of(views, !write),
                   .ring = ring,
                   .direction = write ? Direction::write : Direction::read,
                   .cufile = cufile && ring,
                   .verify = verify,
                   .access = access,
                   .seal = seal,
                   .workers = workers,
                   .staging_bytes = staging_bytes};
  batch.files.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); i++)
    batch.files.push_back({std::move(names[i]),
                           {trailers[i].c_str(), trailers[i].size()},
                           parts.subspan(bounds[i], bounds[i + 1] - bounds[i])});
  return move_blocks(PythonCaller().self(), batch);
}

} // namespace

void bind_blocks(nb::module_ &module) {
  using namespace nb::literals;
  module.def("move_blocks", move_block_files, "directory"_a, "names"_a, "trailers"_a, "views"_a,
             "parts"_a, "bounds"_a, "ring"_a.none(), "write"_a, "cufile"_a, "verify"_a, "access"_a,
             "seal"_a, "workers"_a, "staging_bytes"_a);
  module.def("create_files", [](nb::handle directory, const Names &names) {
    std::string path = path_of(directory);
    create_files(PythonCaller().self(), path, names);
  });
  module.def("file_sizes", [](nb::handle directory, const Names &names, std::size_t workers) {
    std::string path = path_of(directory);
    return file_sizes(PythonCaller().self(), path, names, workers);
  });
  module.def("extend_crc32c", [](std::uint32_t before, nb::handle buffer) {
    std::span bytes = bytes_of(buffer, false);
    PythonCaller caller;
    if (bytes.size() > kBriefBytes)
      caller.release_gil();
    return crc32c(before, bytes);
  });
}

} // namespace gds
