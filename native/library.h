// Libraries that are found at run time, so that the build needs neither them nor their headers.
#pragma once

#include <dlfcn.h>
#include <stdexcept>
#include <string>

namespace gds {

class Library {
public:
  // It stays loaded for good.
  explicit Library(const char *name) : handle_(dlopen(name, RTLD_NOW)) {
    if (!handle_)
      throw std::runtime_error(dlerror());
  }

  // Converts to whichever pointer to a function it initialises.
  struct Symbol {
    void *address;
    // NOLINTNEXTLINE(misc-explicit-constructor)
    template <class Function> operator Function *() const {
      return reinterpret_cast<Function *>(address);
    }
  };

  Symbol optional(const char *name) const { return {dlsym(handle_, name)}; }

  Symbol operator[](const char *name) const {
    if (Symbol found = optional(name); found.address)
      return found;
    throw std::runtime_error(std::string("the library lacks ") + name);
  }

private:
  void *handle_;
};

} // namespace gds
