// The calls of the cufile route. Python has loaded the library and opened its driver by then.
#pragma once

#include "descriptor.h"
#include "ring.h"

#include <mutex>

namespace gds {

// A file as cuFile knows it, from its first transfer until `close`.
class Registration : Immovable {
public:
  ~Registration() { close(); }

  // Does nothing the second time.
  void open(int fd, Direction direction);
  // The chunk's address is on the GPU whose context is current.
  void move(Chunk chunk, Direction direction) const;
  void close();

private:
  std::mutex mutex_;
  Descriptor direct_;
  std::atomic<void *> handle_ = nullptr;
  pid_t process_ = 0;
};

// Device memory that will be used again and again. It is registered when cuFile first meets it,
// which spares every transfer a copy through cuFile's own buffers on the GPU.
class ReusedMemory : Immovable {
public:
  ReusedMemory(std::byte *address, std::size_t nbytes);
  ~ReusedMemory();

  // What cuFile must be given as the buffer that holds an address.
  static std::byte *base_of(std::byte *address);

private:
  std::byte *address_;
  std::size_t nbytes_;
  bool tried_ = false;
  Context registered_in_ = nullptr;
};

} // namespace gds
