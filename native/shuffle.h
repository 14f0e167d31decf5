// The undoing of the byte shuffle that HDF5 and Zarr put before a compressor.
//
// NumPy and numcodecs move one byte at a time, which takes a fifth as long as inflating it.
#pragma once

#include <nanobind/nanobind.h>

namespace gds {

void bind_shuffle(nanobind::module_ &module);

} // namespace gds
