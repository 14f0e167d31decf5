#include "blocks.h"

#include "crc32c.h"
#include "io.h"
#include "pages.h"

#include <cstring>

namespace gds {
namespace {

// A longer block is shared out among the workers, and is written past the page cache.
constexpr std::size_t kBlockPieceBytes = 2 << 20;
// A shorter one is read through the page cache, where it then stays.
constexpr std::size_t kDirectBlockBytes = 128 << 10;
constexpr std::size_t kChecksumBytes = sizeof(std::uint32_t);

int open_directory(const std::string &path) {
  return open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

std::span<const std::byte> text_bytes(const std::string &text) {
  return std::as_bytes(std::span(text));
}

bool is_paged(const Chunk &chunk) { return !within_page(number(chunk.address) | chunk.nbytes); }

std::uint32_t checksum_of(std::span<const Chunk> chunks) {
  std::uint32_t crc = 0;
  for (const Chunk &chunk : chunks)
    crc = crc32c(crc, {chunk.address, chunk.nbytes});
  return crc;
}

// What the workers know of one block. Whoever ends its last piece concludes it.
struct BlockState {
  std::uint64_t nbytes = 0;
  std::atomic<std::size_t> pieces_left = 0;
  std::atomic<std::uint32_t> crc = 0, stored_crc = 0;
  std::atomic<bool> trusted = false; // a piece was read with no checksum
  std::atomic<int> error = 0;
};

struct BlockPiece {
  std::size_t block;
  std::uint64_t offset, nbytes;
};

struct BlockWork {
  const BlockBatch &batch;
  int directory;
  std::vector<BlockState> states;
  std::vector<BlockPiece> pieces{};
  std::atomic<std::size_t> drawn = 0;
};

// One worker. On a GPU it has lanes, and works until another worker wants them.
class BlockMover : Immovable {
public:
  BlockMover(Caller &caller, BlockWork &work, Lanes *lanes)
      : caller_(caller), work_(work), batch_(work.batch), lanes_(lanes) {}

  void run() {
    for (; !(lanes_ && turn_ && lanes_->in_demand()); turn_++) {
      caller_.check();
      std::size_t next = work_.drawn++;
      if (next >= work_.pieces.size())
        break;
      attempt(work_.pieces[next]);
    }
    if (lanes_)
      lanes_->wait_for_all();
  }

private:
  void attempt(const BlockPiece &piece) {
    const BlockFile &block = batch_.files[piece.block];
    BlockState &state = work_.states[piece.block];
    if (state.error)
      return;
    bool reads = batch_.direction == Direction::read;
    int flags = (File::kFlags & ~O_ACCMODE) | (reads ? O_RDONLY | O_NOATIME : O_WRONLY);
    Descriptor file(openat(work_.directory, block.name.c_str(), flags));
    if (file.get() < 0) {
      state.error = errno;
      return;
    }
    locate(block, piece);
    try {
      reads ? read(file.release(), block, state, piece) : write(file.get(), block, state, piece);
    } catch (const Failure &failure) {
      switch (failure.cause) {
      case Cause::system:
        if (failure.code == EFAULT) // The memory is at fault, and not the file.
          throw;
        state.error = reads && failure.code != ENOMEM ? EBADMSG : failure.code;
        break;
      case Cause::irregular:
      case Cause::sizeless:
      case Cause::shrank:
      case Cause::modified:
      case Cause::nameless:
        state.error = EBADMSG;
        break;
      default:
        throw;
      }
    }
  }

  // Finds the piece in the memory, as `parts_` and as `chunks_`.
  void locate(const BlockFile &block, const BlockPiece &piece) {
    parts_.clear(), chunks_.clear();
    for (std::uint64_t at = 0; const Part &part : block.parts) {
      auto first = std::max(at, piece.offset);
      auto last = std::min(at + part.nbytes, piece.offset + piece.nbytes);
      if (first < last)
        parts_.push_back({part.position + (first - at), first, last - first});
      at += part.nbytes;
    }
    for (auto [position, offset, nbytes] : parts_)
      batch_.memory.each(position, nbytes, [&, at = offset](std::byte *address, auto n) mutable {
        chunks_.push_back({at, address, n});
        at += n;
      });
  }

  // From here on the piece's `chunks_` are a lane.
  void use_lane(const BlockPiece &piece) {
    chunks_.clear();
    if (piece.nbytes)
      chunks_.push_back({piece.offset, lanes_->wait(turn_), piece.nbytes});
  }

  void copy_lane(Direction direction) {
    if (!chunks_.empty())
      lanes_->copy(turn_, chunks_[0].address, parts_, batch_.memory, direction);
  }

  void move_by_cufile(int fd) {
    Registration registration;
    Extent extent{.parts = {}, .fd = fd, .registration = &registration};
    Channel(extent, batch_.direction, 0).move(caller_, chunks_);
    chunks_.clear();
  }

  // In one request, and without the second descriptor that a channel opens. If it fails, a channel
  // will find out why.
  bool read_pages_directly(File &file) {
    if (!std::ranges::all_of(chunks_, is_paged) || fcntl(file.fd(), F_SETFL, O_DIRECT | O_NOATIME))
      return false;
    try {
      read_chunks(file.fd(), chunks_, file.size());
      return true;
    } catch (const Failure &) {
      fcntl(file.fd(), F_SETFL, O_NOATIME);
      return false;
    }
  }

  void move_chunks(int fd, File *file, bool direct) {
    Extent extent{.parts = {}, .fd = fd};
    extent.file = file;
    extent.access = direct ? Access::direct : Access::buffered;
    if (!chunks_.empty())
      Channel(extent, batch_.direction, batch_.staging_bytes).move(caller_, chunks_);
  }

  // Room for the end of a file. As whole pages it goes into one request with the pages before it.
  Chunk end_chunk(std::uint64_t offset, std::size_t nbytes, bool direct) {
    end_.resize(page_ceil(nbytes) + kPageBytes);
    bool paged = direct && std::ranges::all_of(chunks_, is_paged);
    return {offset, end_.data() + within_page(-number(end_.data())),
            paged ? page_ceil(nbytes) : nbytes};
  }

  void read(int fd, const BlockFile &block, BlockState &state, const BlockPiece &piece) {
    File file(fd, false);
    std::size_t end_bytes = block.trailer.size() + kChecksumBytes;
    if (file.size() != state.nbytes + end_bytes)
      throw Failure(Cause::modified);
    bool sealed = file.status().st_mtim.tv_nsec == seal_of(file.status());
    bool checks = batch_.verify || !sealed;
    bool direct = batch_.access != Access::buffered && !batch_.cufile &&
                  state.nbytes >= kDirectBlockBytes && end_bytes <= kDirectBlockBytes &&
                  (batch_.access == Access::direct || !file.holds(piece.offset + piece.nbytes / 2));
    if (batch_.cufile)
      move_by_cufile(fd);
    else if (lanes_)
      use_lane(piece);

    std::uint64_t later_bytes = state.nbytes - piece.offset - piece.nbytes;
    if (!later_bytes)
      chunks_.push_back(end_chunk(state.nbytes, end_bytes, direct));
    if (!direct || !read_pages_directly(file))
      move_chunks(fd, &file, direct);
    if (!later_bytes) {
      state.stored_crc = checksum_after(block.trailer, chunks_.back().address);
      chunks_.pop_back();
    }

    if (lanes_ && !batch_.cufile)
      copy_lane(Direction::read);
    else if (lanes_ && checks)
      download(piece);
    if (checks) {
      state.crc ^= crc32c_share(checksum_of(chunks_), later_bytes);
    } else {
      file.verify();
      state.trusted = true;
    }
    if (--state.pieces_left)
      return;
    // If it has lost or gained its seal between two pieces, there is no checksum of the whole.
    if (state.trusted ? checks || state.crc : whole_checksum(block, state) != state.stored_crc)
      throw Failure(Cause::modified);
    if (!sealed)
      seal(fd, file.status());
  }

  void write(int fd, const BlockFile &block, BlockState &state, const BlockPiece &piece) {
    if (batch_.cufile)
      move_by_cufile(fd);
    if (lanes_)
      download(piece);
    state.crc ^= crc32c_share(checksum_of(chunks_), state.nbytes - piece.offset - piece.nbytes);
    if (batch_.cufile)
      chunks_.clear();
    bool is_whole = piece.nbytes == state.nbytes;
    if (!is_whole) {
      move_chunks(fd, nullptr, state.nbytes > kBlockPieceBytes);
      chunks_.clear();
    }
    if (--state.pieces_left)
      return;

    Chunk end = end_chunk(state.nbytes, block.trailer.size() + kChecksumBytes, false);
    std::uint32_t crc = whole_checksum(block, state);
    std::memcpy(std::ranges::copy(text_bytes(block.trailer), end.address).out, &crc, sizeof crc);
    chunks_.push_back(end);
    write_chunks(fd, chunks_);
    // A hole may be a truncation that came between two writes. The first hit will see.
    struct stat status{};
    if (std::cmp_equal(lseek(fd, 0, SEEK_HOLE), end.end()) && fstat(fd, &status) == 0)
      seal(fd, status);
  }

  void download(const BlockPiece &piece) {
    use_lane(piece);
    copy_lane(Direction::write);
    lanes_->wait(turn_);
  }

  static std::uint32_t checksum_after(const std::string &trailer, const std::byte *end) {
    if (std::memcmp(end, trailer.data(), trailer.size()) != 0)
      throw Failure(Cause::modified);
    std::uint32_t crc = 0;
    std::memcpy(&crc, end + trailer.size(), sizeof crc);
    return crc;
  }

  static std::uint32_t whole_checksum(const BlockFile &block, const BlockState &state) {
    return crc32c(crc32c(state.crc, text_bytes(block.trailer)), text_bytes(block.name));
  }

  long seal_of(const struct stat &status) const {
    return long((batch_.seal + status.st_ino) % 1'000'000'000);
  }

  // If that fails, as on a read-only disk, each hit computes the checksum.
  void seal(int fd, const struct stat &status) const {
    std::array<timespec, 2> times{{{0, UTIME_OMIT}, {status.st_mtim.tv_sec, seal_of(status)}}};
    futimens(fd, times.data());
  }

  Caller &caller_;
  BlockWork &work_;
  const BlockBatch &batch_;
  Lanes *lanes_;
  std::size_t turn_ = 0;
  std::vector<Part> parts_;
  std::vector<Chunk> chunks_;
  std::vector<std::byte> end_;
};

} // namespace

std::vector<int> move_blocks(Caller &caller, const BlockBatch &batch) {
  caller.release_gil();
  Descriptor directory(open_directory(batch.directory));
  int refusal = errno;
  std::vector<int> errors(batch.files.size(), refusal);
  if (directory.get() < 0)
    return errors;
  Ring *ring = batch.ring;
  std::uint64_t piece_bytes = kBlockPieceBytes, total_bytes = 0, longest_bytes = 1;
  if (ring)
    piece_bytes = std::min(piece_bytes, ring->most_piece_bytes(batch.staging_bytes));
  BlockWork work{batch, directory.get(), std::vector<BlockState>(batch.files.size())};
  for (std::size_t i = 0; i < batch.files.size(); i++) {
    BlockState &state = work.states[i];
    for (const Part &part : batch.files[i].parts)
      state.nbytes += part.nbytes;
    for (std::uint64_t at = 0; !at || at < state.nbytes; at += piece_bytes, state.pieces_left++)
      work.pieces.push_back({i, at, std::min(piece_bytes, state.nbytes - at)});
    total_bytes += state.nbytes;
    longest_bytes = std::max(longest_bytes, std::min(piece_bytes, state.nbytes));
  }

  std::size_t workers = std::min(batch.workers, work.pieces.size());
  if (ring) {
    Lanes::Use use{batch.direction, page_ceil(longest_bytes), total_bytes, batch.staging_bytes};
    workers = std::min(workers, ring->most_workers(batch.staging_bytes));
    ring->threads().parallel_for(caller, workers, [&](Caller &worker) {
      while (work.drawn < work.pieces.size()) {
        Lanes lanes(worker, *ring, use);
        BlockMover(worker, work, &lanes).run();
      }
    });
  } else {
    parallel_for(caller, workers, [&](Caller &worker) { BlockMover(worker, work, nullptr).run(); });
  }
  for (std::size_t i = 0; i < errors.size(); i++)
    errors[i] = work.states[i].error;
  return errors;
}

void create_files(Caller &caller, const std::string &directory,
                  std::span<const std::string> names) {
  caller.release_gil();
  Descriptor root(checked([&] { return open_directory(directory); }));
  for (const std::string &name : names) {
    int flags = O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC;
    close(checked([&] { return openat(root.get(), name.c_str(), flags, 0600); }));
  }
}

std::vector<std::int64_t> file_sizes(Caller &caller, const std::string &directory,
                                     std::span<const std::string> names, std::size_t workers) {
  constexpr std::size_t kFewNames = 4, kShare = 128;
  // For a few, and with no descriptor to spare, whole paths serve.
  if (names.size() > kFewNames)
    caller.release_gil();
  Descriptor root(names.size() > kFewNames ? open_directory(directory) : -1);
  auto size_of = [&](const std::string &name) {
    struct stat status{};
    int failed = root.get() < 0 ? stat((directory + '/').append(name).c_str(), &status)
                                : fstatat(root.get(), name.c_str(), &status, 0);
    return failed ? -1 : status.st_size;
  };
  std::vector<std::int64_t> sizes(names.size());
  std::atomic<std::size_t> drawn = 0;
  parallel_for(caller, std::min(workers, names.size() / kShare), [&](Caller &worker) {
    for (std::size_t first = 0; worker.check(), (first = drawn.fetch_add(kShare)) < names.size();)
      for (std::size_t i = first; i < std::min(first + kShare, names.size()); i++)
        sizes[i] = size_of(names[i]);
  });
  return sizes;
}

} // namespace gds
