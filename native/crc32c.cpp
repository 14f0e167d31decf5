#include "crc32c.h"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_acle.h>
#endif

namespace gds {
namespace {

// Every processor that NumPy 2 or CUDA runs on has these instructions.
#ifdef __x86_64__
#define GDS_USES_CRC [[gnu::target("sse4.2")]]
GDS_USES_CRC std::uint32_t add_word(std::uint32_t crc, std::uint64_t word) {
  return _mm_crc32_u64(crc, word);
}
GDS_USES_CRC std::uint32_t add_byte(std::uint32_t crc, std::uint8_t byte) {
  return _mm_crc32_u8(crc, byte);
}
#else
#define GDS_USES_CRC [[gnu::target("+crc")]]
GDS_USES_CRC std::uint32_t add_word(std::uint32_t crc, std::uint64_t word) {
  return __crc32cd(crc, word);
}
GDS_USES_CRC std::uint32_t add_byte(std::uint32_t crc, std::uint8_t byte) {
  return __crc32cb(crc, byte);
}
#endif

// Polynomials modulo that of the checksum. The highest bit stands for 1.
constexpr std::uint32_t kPolynomial = 0x82f63b78, kOne = 1U << 31;

constexpr std::uint32_t times(std::uint32_t left, std::uint32_t right) {
  std::uint32_t product = 0;
  for (; left; left <<= 1, right = (right >> 1) ^ (right & 1 ? kPolynomial : 0))
    product ^= left & kOne ? right : 0;
  return product;
}

constexpr std::uint32_t after_zeros(std::uint32_t crc, std::uint64_t nbytes) {
  for (std::uint32_t power = kOne >> 8; nbytes; nbytes >>= 1, power = times(power, power))
    crc = nbytes & 1 ? times(crc, power) : crc;
  return crc;
}

// An instruction waits three cycles for the one before, so several stripes go side by side.
constexpr std::size_t kStripes = 8, kStripeBytes = 512;

// `after_zeros` for one stripe, by each byte of the checksum.
constexpr auto kPastStripe = [] {
  std::array<std::array<std::uint32_t, 256>, 4> table{};
  std::uint32_t factor = after_zeros(kOne, kStripeBytes);
  for (std::uint32_t place = 0; place < 4; place++)
    for (std::uint32_t value = 0; value < 256; value++)
      table[place][value] = times(value << 8 * place, factor);
  return table;
}();

std::uint32_t past_stripe(std::uint32_t crc) {
  return kPastStripe[0][crc & 255] ^ kPastStripe[1][crc >> 8 & 255] ^
         kPastStripe[2][crc >> 16 & 255] ^ kPastStripe[3][crc >> 24];
}

std::uint64_t word_at(const std::byte *address) {
  std::uint64_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

GDS_USES_CRC std::uint32_t add_bytes(std::uint32_t crc, std::span<const std::byte> bytes) {
  for (; bytes.size() >= kStripes * kStripeBytes; bytes = bytes.subspan(kStripes * kStripeBytes)) {
    std::array<std::uint32_t, kStripes> stripes{};
    for (std::size_t at = 0; at < kStripeBytes; at += 8)
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kStripes; i++)
        stripes[i] = add_word(stripes[i], word_at(&bytes[i * kStripeBytes + at]));
    for (std::uint32_t stripe : stripes)
      crc = past_stripe(crc) ^ stripe;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8))
    crc = add_word(crc, word_at(bytes.data()));
  for (std::byte byte : bytes)
    crc = add_byte(crc, std::uint8_t(byte));
  return crc;
}

#ifdef __x86_64__
constexpr std::size_t kVectors = 4, kVectorBytes = 64, kFoldBytes = kVectors * kVectorBytes;

bool can_fold() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
}

// Carries a window along the bytes that has the same checksum as all up to its end. Their length is
// a multiple of the window's. As it reads in order, it is twice as quick on bytes in no cache.
[[gnu::target("avx512f,vpclmulqdq")]]
std::uint32_t add_by_folding(std::uint32_t crc, std::span<const std::byte> bytes) {
  constexpr std::int64_t kLow = after_zeros(1, kFoldBytes), kHigh = after_zeros(1, kFoldBytes - 8);
  const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
  __m512i window[kVectors];
  for (std::size_t i = 0; i < kVectors; i++)
    window[i] = _mm512_loadu_si512(&bytes[i * kVectorBytes]);
  window[0] ^= _mm512_maskz_set1_epi32(1, int(crc));
  for (std::size_t at = kFoldBytes; at < bytes.size(); at += kFoldBytes)
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; i++)
      window[i] = _mm512_clmulepi64_epi128(window[i], factors, 0x00) ^
                  _mm512_clmulepi64_epi128(window[i], factors, 0x11) ^
                  _mm512_loadu_si512(&bytes[at + i * kVectorBytes]);
  std::array<std::byte, kFoldBytes> rest{};
  for (std::size_t i = 0; i < kVectors; i++)
    _mm512_storeu_si512(&rest[i * kVectorBytes], window[i]);
  return add_bytes(0, rest);
}
#endif

} // namespace

std::uint32_t crc32c(std::uint32_t before, std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (std::size_t most = bytes.size() - bytes.size() % kFoldBytes; most && can_fold())
    return ~add_bytes(add_by_folding(~before, bytes.first(most)), bytes.subspan(most));
#endif
  return ~add_bytes(~before, bytes);
}

std::uint32_t crc32c_share(std::uint32_t piece, std::uint64_t later_bytes) {
  return after_zeros(piece, later_bytes);
}

} // namespace gds
