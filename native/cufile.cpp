#include "cufile.h"

#include "process.h"
#include "streams.h"

#include <fcntl.h>
#include <filesystem>
#include <map>
#include <unistd.h>

namespace gds {
namespace {

struct Cufile {
  // Its own codes lie above this, and it leaves them in errno too.
  static constexpr int kFirstCode = 5000;

  struct Status {
    int code, cuda_code;
  };
  struct Description {
    int type = 1; // a descriptor
    long fd;
    void *operations = nullptr;
  };

  Library library{"libcufile.so.0"};
  Status (*add_file)(void **, Description *) = library["cuFileHandleRegister"];
  void (*drop_file)(void *) = library["cuFileHandleDeregister"];
  Status (*add_memory)(std::byte *, std::size_t, int) = library["cuFileBufRegister"];
  Status (*drop_memory)(std::byte *) = library["cuFileBufDeregister"];
  ssize_t (*read)(void *, std::byte *, std::size_t, off_t, off_t) = library["cuFileRead"];
  ssize_t (*write)(void *, std::byte *, std::size_t, off_t, off_t) = library["cuFileWrite"];
};

const Cufile &cufile() {
  static const Cufile loaded;
  return loaded;
}

struct ReusedTable {
  std::mutex mutex;
  std::map<std::byte *, ReusedMemory *> by_end;
};

const PerProcess<ReusedTable> reused;

// cuFile opens a file a second time by its name, so that name must still be this file's.
bool has_its_name(const std::string &link) {
  std::error_code failed;
  return std::filesystem::equivalent(link, std::filesystem::read_symlink(link, failed), failed);
}

} // namespace

void Registration::open(int fd, Direction direction) {
  std::scoped_lock lock(mutex_);
  if (handle_)
    return;
  std::string link = link_of(fd);
  int mode = direction == Direction::read ? O_RDONLY : O_RDWR;
  Descriptor direct(::open(link.c_str(), mode | O_DIRECT | O_CLOEXEC));
  if (direct.get() < 0)
    throw Failure(Cause::cufile, errno, "open the file");
  void *handle = nullptr;
  Cufile::Description description{.fd = direct.get()};
  int code = cufile().add_file(&handle, &description).code;
  if (!has_its_name(link)) {
    if (!code)
      cufile().drop_file(handle);
    throw Failure(Cause::nameless);
  }
  if (code)
    throw Failure(Cause::cufile, code, "register the file");
  direct_.reset(direct.release());
  process_ = getpid();
  handle_ = handle;
}

void Registration::move(Chunk chunk, Direction direction) const {
  bool reads = direction == Direction::read;
  std::byte *base = ReusedMemory::base_of(chunk.address);
  for (std::size_t done = 0; done < chunk.nbytes;) {
    errno = 0;
    ssize_t moved = (reads ? cufile().read : cufile().write)(handle_, base, chunk.nbytes - done,
                                                             off_t(chunk.offset + done),
                                                             chunk.address + done - base);
    if (moved <= 0) {
      int code = moved < -Cufile::kFirstCode ? int(-moved) : moved ? errno : ENODATA;
      throw Failure(Cause::cufile, code, reads ? "read" : "write");
    }
    done += moved;
  }
}

void Registration::close() {
  if (void *handle = handle_.exchange(nullptr); handle && process_ == getpid())
    cufile().drop_file(handle);
  direct_.reset();
}

ReusedMemory::ReusedMemory(std::byte *address, std::size_t nbytes)
    : address_(address), nbytes_(nbytes) {
  std::scoped_lock lock(reused->mutex);
  reused->by_end[address + nbytes] = this;
}

ReusedMemory::~ReusedMemory() {
  std::scoped_lock lock(reused->mutex);
  // A forked child's table is empty.
  if (!reused->by_end.erase(address_ + nbytes_) || !registered_in_)
    return;
  undo_in(registered_in_, [&] { return cufile().drop_memory(address_).code; });
}

std::byte *ReusedMemory::base_of(std::byte *address) {
  std::scoped_lock lock(reused->mutex);
  auto found = reused->by_end.upper_bound(address);
  if (found == reused->by_end.end() || address < found->second->address_)
    return address;
  ReusedMemory &memory = *found->second;
  // A refusal, as when the GPU's window for other devices is full, costs only that copy.
  if (Context context = nullptr; !std::exchange(memory.tried_, true) &&
                                 !driver().get_context(&context) &&
                                 !cufile().add_memory(memory.address_, memory.nbytes_, 0).code)
    memory.registered_in_ = context;
  return memory.registered_in_ ? memory.address_ : address;
}

} // namespace gds
