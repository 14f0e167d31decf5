// Answers KvikIO's two questions about the host, which decide whether its AUTO mode tries cuFile.
// Loaded globally ahead of libkvikio.so, these take the place of its own definitions.
namespace kvikio {

bool run_udev_readable() noexcept { return true; }
bool is_running_in_wsl() noexcept { return false; }

} // namespace kvikio
