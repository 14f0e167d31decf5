#include "io.h"

#include "failure.h"
#include "pages.h"
#include "pool.h"
#include "process.h"

#include <climits>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <utility>

namespace gds {
namespace {

// Calls `move(vectors, count, offset)` for each stretch of the file, until its bytes before `end`
// are done.
template <class Move> void move_all(std::span<const Chunk> chunks, std::uint64_t end, Move move) {
  iovec vectors[IOV_MAX];
  while (!chunks.empty()) {
    std::uint64_t offset = chunks[0].offset, stop = offset;
    int count = 0;
    for (; count < IOV_MAX && !chunks.empty() && chunks[0].offset == stop; count++) {
      vectors[count] = {chunks[0].address, chunks[0].nbytes};
      stop = chunks[0].end();
      chunks = chunks.subspan(1);
    }
    for (iovec *next = vectors; offset < std::min(stop, end);) {
      std::size_t moved = move(next, count, static_cast<off_t>(offset));
      offset += moved;
      for (; count && moved >= next->iov_len; next++, count--)
        moved -= next->iov_len;
      if (count)
        *next = {static_cast<std::byte *>(next->iov_base) + moved, next->iov_len - moved};
    }
  }
}

// A queue of the kernel's. It is kept, because tearing one down takes tens of milliseconds.
class AioContext {
public:
  // Each counts against fs.aio-max-nr, which the whole machine shares.
  static constexpr std::size_t kMost = 6, kDepth = 512;

  bool open() { return id_ || syscall(SYS_io_setup, kDepth, &id_) == 0; }

  // The events of the requests, or of fewer if AIO fails. None is in flight afterwards.
  std::vector<io_event> run(std::span<iocb *> requests) {
    std::vector<io_event> events(requests.size());
    std::size_t sent = 0, done = 0, total = requests.size();
    try {
      while (done < total) {
        if (std::size_t room = std::min(total - sent, kDepth - (sent - done)))
          sent += checked([&] { return syscall(SYS_io_submit, id_, room, &requests[sent]); });
        std::size_t flying = sent - done;
        std::size_t least = sent == total ? flying : std::min(flying, kDepth / 2);
        done += checked(
            [&] { return syscall(SYS_io_getevents, id_, least, flying, &events[done], nullptr); });
      }
    } catch (const Failure &) {
      if (sent > done) // However many reads are in flight, this waits for them.
        syscall(SYS_io_destroy, std::exchange(id_, 0));
    }
    events.resize(done);
    return events;
  }

private:
  aio_context_t id_ = 0;
};

const PerProcess<Pool<AioContext>> contexts;

Pool<AioContext>::Lease take_context(Caller &caller) {
  return contexts->take(caller, AioContext::kMost, [] { return new AioContext; });
}

} // namespace

void read_chunks(int fd, std::span<const Chunk> chunks, std::uint64_t size) {
  move_all(chunks, size, [&](const iovec *vectors, int count, off_t offset) {
    auto read = [&] {
      return count == 1 ? pread(fd, vectors->iov_base, vectors->iov_len, offset)
                        : preadv(fd, vectors, count, offset);
    };
    if (ssize_t got = checked(read))
      return got;
    throw Failure(Cause::shrank);
  });
}

bool read_if_cached(int fd, const Chunk &chunk) {
  iovec into{chunk.address, chunk.nbytes};
  ssize_t got = preadv2(fd, &into, 1, static_cast<off_t>(chunk.offset), RWF_NOWAIT);
  return std::cmp_equal(got, chunk.nbytes);
}

void write_chunks(int fd, std::span<const Chunk> chunks) {
  move_all(chunks, UINT64_MAX, [&](const iovec *vectors, int count, off_t offset) {
    if (ssize_t written = checked([&] { return pwritev(fd, vectors, count, offset); }))
      return written;
    throw Failure(Cause::system, EIO);
  });
}

void read_chunks_at_once(Caller &caller, int fd, std::span<const Chunk> chunks,
                         std::uint64_t size) {
  constexpr std::size_t kFewest = 4;
  if (chunks.size() < kFewest)
    return read_chunks(fd, chunks, size);
  std::vector<iocb> requests(chunks.size());
  std::vector<iocb *> pointers(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); i++) {
    iocb &request = *(pointers[i] = &requests[i]);
    request.aio_data = i;
    request.aio_lio_opcode = IOCB_CMD_PREAD;
    request.aio_fildes = fd;
    request.aio_buf = number(chunks[i].address);
    request.aio_nbytes = chunks[i].nbytes;
    request.aio_offset = static_cast<std::int64_t>(chunks[i].offset);
  }
  std::vector<std::int64_t> got(chunks.size());
  if (auto context = take_context(caller); context->open())
    for (const io_event &event : context->run(pointers))
      got[event.data] = event.res;
  // What is short or failed is read again by itself, which also tells the real error.
  for (std::size_t i = 0; i < chunks.size(); i++)
    if (got[i] < 0 || chunks[i].offset + got[i] < std::min(chunks[i].end(), size)) {
      caller.check();
      read_chunks(fd, chunks.subspan(i, 1), size);
    }
}

std::size_t aio_workers(Caller &caller) {
  return take_context(caller)->open() ? AioContext::kMost : 0;
}

std::size_t aio_contexts_taken() { return contexts->taken(); }

} // namespace gds
