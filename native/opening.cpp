#include "opening.h"

#include <array>
#include <linux/magic.h>
#include <string_view>
#include <sys/vfs.h>
#include <unistd.h>

namespace gds {
namespace {

// The hashes of some folders in which a file was on a local disk. A stale one costs only time.
std::array<std::atomic<std::size_t>, 1024> local_folders;

bool is_local(int fd) {
  constexpr std::uint32_t kLocal[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                      TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
  struct statfs found{};
  return fstatfs(fd, &found) == 0 &&
         std::ranges::count(kLocal, static_cast<std::uint32_t>(found.f_type));
}

// It fails unless the kernel has the whole path cached, and always before Linux 5.12.
// A link may lead to any file system.
int open_if_cached(const char *path) {
  constexpr long kOpenat2 = 437;
  constexpr std::uint64_t kResolveCached = 0x20;
  struct {
    std::uint64_t flags = File::kFlags | O_NOFOLLOW, mode = 0, resolve = kResolveCached;
  } how;
  return static_cast<int>(syscall(kOpenat2, AT_FDCWD, path, &how, sizeof how));
}

} // namespace

std::unique_ptr<File> open_file(Caller &caller, const std::string &path) {
  std::size_t folder = std::hash<std::string_view>()({path.data(), path.rfind('/') + 1});
  std::atomic<std::size_t> &known = local_folders[folder % local_folders.size()];
  if (int fd = known == folder ? open_if_cached(path.c_str()) : -1; fd >= 0)
    return std::make_unique<File>(fd, true);
  caller.release_gil();
  int fd = open_to_read(AT_FDCWD, path.c_str());
  auto file = std::make_unique<File>(fd, is_local(fd));
  known = file->prompt() ? folder : 0;
  return file;
}

} // namespace gds
