#include "shuffle.h"

#include "interpreter.h"

#include <algorithm>
#include <stdexcept>

namespace gds {
namespace {

// With a width that is known here, the compiler interleaves whole vectors.
template <std::size_t kWidth>
void interleave(const std::byte *__restrict planes, std::byte *__restrict items,
                std::size_t count) {
  for (std::size_t item = 0; item < count; item++)
    for (std::size_t plane = 0; plane < kWidth; plane++)
      items[item * kWidth + plane] = planes[plane * count + item];
}

void unshuffle(nb::handle source, nb::handle target, std::size_t width) {
  constexpr std::size_t kBriefBytes = 64 << 10;
  std::span from = bytes_of(source, false);
  std::span to = bytes_of(target, true);
  if (!width || from.size() != to.size())
    throw std::invalid_argument("items need a width, and as much room as they take");
  PythonCaller caller;
  if (from.size() > kBriefBytes)
    caller.release_gil();
  std::size_t count = from.size() / width;
  if (width == 2)
    interleave<2>(from.data(), to.data(), count);
  else if (width == 4)
    interleave<4>(from.data(), to.data(), count);
  else if (width == 8)
    interleave<8>(from.data(), to.data(), count);
  else
    for (std::size_t item = 0; item < count; item++)
      for (std::size_t plane = 0; plane < width; plane++)
        to[item * width + plane] = from[plane * count + item];
  std::ranges::copy(from.subspan(count * width), to.subspan(count * width).begin());
}

} // namespace

void bind_shuffle(nb::module_ &module) { module.def("unshuffle", unshuffle); }

} // namespace gds
