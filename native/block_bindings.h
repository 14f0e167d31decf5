// blocks.h, for Python.
#pragma once

#include <nanobind/nanobind.h>

namespace gds {

void bind_blocks(nanobind::module_ &module);

} // namespace gds
