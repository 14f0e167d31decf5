// Reads and writes that move every byte or throw.
#pragma once

#include "caller.h"
#include "views.h"

#include <span>

namespace gds {

// A chunk need not be filled past `size`, the end of the file.
void read_chunks(int fd, std::span<const Chunk> chunks, std::uint64_t size);
// False, with no wait, unless the page cache gave all of it.
bool read_if_cached(int fd, const Chunk &chunk);
// Side by side, by Linux AIO, which containers allow where they forbid io_uring. It is for
// O_DIRECT: buffered reads would run in turn. Without AIO it is `read_chunks`.
void read_chunks_at_once(Caller &caller, int fd, std::span<const Chunk> chunks, std::uint64_t size);
void write_chunks(int fd, std::span<const Chunk> chunks);

// How many workers can have AIO at a time; 0 if the system refuses it.
std::size_t aio_workers(Caller &caller);
std::size_t aio_contexts_taken();

} // namespace gds
