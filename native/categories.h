// Codes for the strings of a table's column, in memory that Python owns.
//
// Arrow's own encoder starts anew for each array, and waits for a cache miss at each string.
#pragma once

#include <nanobind/nanobind.h>

namespace gds {

void bind_categories(nanobind::module_ &module);

} // namespace gds
