// The remote engine's part of gds_store._core.
#pragma once

#include "interpreter.h"

namespace gds::remote {

void bind(nb::module_ &module);

} // namespace gds::remote
