// Opens files, and keeps the GIL where that cannot wait for a disk or a server.
#pragma once

#include "file.h"

#include <memory>
#include <string>

namespace gds {

// `path` is absolute.
std::unique_ptr<File> open_file(Caller &caller, const std::string &path);

} // namespace gds
