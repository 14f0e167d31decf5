#include "categories.h"

#include "interpreter.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace gds {
namespace {

template <class Item> std::span<Item> typed_span(nb::handle buffer) {
  std::span<std::byte> bytes = bytes_of(buffer, !std::is_const_v<Item>);
  return {reinterpret_cast<Item *>(bytes.data()), bytes.size() / sizeof(Item)};
}

template <class Word> std::uint64_t load_word(const char *at) {
  Word word = 0;
  std::memcpy(&word, at, sizeof word);
  return word;
}

// std::hash takes a string's last bytes one by one, which for short ones is most of the work.
// Here the last load overlaps the one before it.
std::uint32_t hash_of(std::string_view word) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const char *start = word.data();
  const std::size_t size = word.size();
  std::uint64_t hash = size * kGoldenRatio;
  auto mix = [&hash](std::uint64_t bits) {
    auto product = static_cast<__uint128_t>(hash ^ bits) * kGoldenRatio;
    hash = static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
  };
  if (size > 8) {
    for (std::size_t at = 0; at + 8 < size; at += 8)
      mix(load_word<std::uint64_t>(start + at));
    mix(load_word<std::uint64_t>(start + size - 8));
  } else if (size >= 4) {
    mix(load_word<std::uint32_t>(start) << 32U | load_word<std::uint32_t>(start + size - 4));
  } else {
    for (std::size_t at = 0; at < size; at++)
      mix(load_word<std::uint8_t>(start + at));
  }
  mix(0);
  return static_cast<std::uint32_t>(hash);
}

// A place in a hash table with linear probing, whose size is a power of two.
struct HashSlot {
  std::uint32_t hash;
  std::uint32_t number; // the code plus 1, or 0 where it is free
};

// Arrow's layout of large strings.
template <class Offset, class Char> struct Strings {
  std::span<Offset> offsets;
  std::span<Char> data;

  std::string_view operator[](std::size_t index) const {
    return {data.data() + offsets[index], data.data() + offsets[index + 1]};
  }
};

struct Dictionary {
  std::span<HashSlot> slots;
  Strings<std::int64_t, char> known;
  std::uint32_t count;

  std::int32_t code_of(std::string_view word, std::uint32_t hash) {
    std::size_t mask = slots.size() - 1;
    std::size_t at = hash & mask;
    for (; slots[at].number; at = (at + 1) & mask)
      if (slots[at].hash == hash && known[slots[at].number - 1] == word)
        return static_cast<std::int32_t>(slots[at].number - 1);
    std::ranges::copy(word, known.data.data() + known.offsets[count]);
    known.offsets[count + 1] = known.offsets[count] + std::ssize(word);
    slots[at] = {.hash = hash, .number = count + 1};
    return static_cast<std::int32_t>(count++);
  }
};

std::uint32_t encode_strings(nb::handle offsets, nb::handle data, nb::handle out, nb::handle slots,
                             nb::handle known_offsets, nb::handle known_data, std::uint32_t count) {
  Strings<const std::int64_t, const char> words{.offsets = typed_span<const std::int64_t>(offsets),
                                                .data = typed_span<const char>(data)};
  std::span codes = typed_span<std::int32_t>(out);
  Dictionary dictionary{.slots = typed_span<HashSlot>(slots),
                        .known = {.offsets = typed_span<std::int64_t>(known_offsets),
                                  .data = typed_span<char>(known_data)},
                        .count = count};
  PythonCaller caller;
  caller.release_gil();
  // A string's slot is fetched from memory while so many before it get their codes.
  constexpr std::size_t kLead = 32;
  std::array<std::uint32_t, kLead> hashes{};
  for (std::size_t i = 0; i < codes.size() + kLead; i++) {
    std::uint32_t &hash = hashes[i % kLead];
    if (i >= kLead)
      codes[i - kLead] = dictionary.code_of(words[i - kLead], hash);
    if (i < codes.size()) {
      hash = hash_of(words[i]);
      __builtin_prefetch(&dictionary.slots[hash & (dictionary.slots.size() - 1)]);
    }
  }
  return dictionary.count;
}

void rehash_strings(nb::handle old_slots, nb::handle new_slots) {
  std::span from = typed_span<const HashSlot>(old_slots);
  std::span to = typed_span<HashSlot>(new_slots);
  PythonCaller caller;
  caller.release_gil();
  std::size_t mask = to.size() - 1;
  for (const HashSlot &slot : from) {
    if (!slot.number)
      continue;
    std::size_t at = slot.hash & mask;
    while (to[at].number)
      at = (at + 1) & mask;
    to[at] = slot;
  }
}

} // namespace

void bind_categories(nb::module_ &module) {
  module.def("encode_strings", encode_strings);
  module.def("rehash_strings", rehash_strings);
}

} // namespace gds
