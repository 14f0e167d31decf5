// Kernels on the bytes of chunks. Each takes a table, and blockIdx.x is the row. No thread depends
// on another: those of a row write different bytes, or meet in an atomic sum.
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The threads of a row share so many steps.
#define SHARE(i, count) \
  for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < (count); i += gridDim.y * blockDim.x)

__device__ u64 little_endian(const u8 *at, int nbytes) {
  if (nbytes == 8 && (u64)at % 8 == 0) return *(const u64 *)at;
  u64 value = 0;
  for (int i = 0; i < nbytes; i++) value |= (u64)at[i] << 8 * i;
  return value;
}

// ---- Shuffles ----

struct Shuffled {
  const u8 *source;
  u8 *target;
  i64 nbytes, item_bytes;
};

// The source has the first byte of every item, then the second. With items of one byte, a copy.
extern "C" __global__ void unshuffle(const Shuffled *rows) {
  const Shuffled row = rows[blockIdx.x];
  const u32 width = row.item_bytes, items = (u32)row.nbytes / width;
  SHARE(i, row.nbytes) {
    row.target[i] = row.source[i < items * width ? i % width * items + i / width : i];
  }
}

// The source has the lowest bit of every item, then the next. The items are a multiple of 8.
extern "C" __global__ void unshuffle_bits(const Shuffled *rows) {
  const Shuffled row = rows[blockIdx.x];
  const u32 width = row.item_bytes, groups = (u32)row.nbytes / width / 8;
  SHARE(i, groups * width) {
    const u32 group = i / width, byte = i % width;
    u32 planes[8];
    for (int bit = 0; bit < 8; bit++) planes[bit] = row.source[(byte * 8 + bit) * groups + group];
    for (int item = 0; item < 8; item++) {
      u32 value = 0;
      for (int bit = 0; bit < 8; bit++) value |= (planes[bit] >> item & 1) << bit;
      row.target[(group * 8 + item) * width + byte] = value;
    }
  }
}

// ---- Framing. One thread follows each chain of sizes. ----

struct Span {
  const u8 *start;
  i64 nbytes;
};

struct Chain {
  const u8 *start;
  i64 nbytes, first_record, records, is_big_endian;
};

// Each record has its size in the four bytes before it. From one that does not fit on, sizes are -1.
extern "C" __global__ void find_records(const Chain *rows, Span *found) {
  const Chain row = rows[blockIdx.x];
  i64 used = 0;
  for (i64 i = 0; i < row.records; i++) {
    used += 4;
    u32 nbytes = used <= row.nbytes ? little_endian(row.start + used - 4, 4) : 0;
    if (row.is_big_endian) nbytes = __byte_perm(nbytes, 0, 0x0123);
    found[row.first_record + i] = {row.start + used, used + nbytes <= row.nbytes ? (i64)nbytes : -1};
    used += nbytes;
  }
}

// The bytes that the blocks of a Zstandard frame claim, or -1 if they have no valid end.
extern "C" __global__ void measure_zstd(const Span *rows, i64 *found) {
  const Span row = rows[blockIdx.x];
  found[blockIdx.x] = -1;
  for (i64 used = 0; used + 3 <= row.nbytes;) {
    const u32 header = little_endian(row.start + used, 3), kind = header >> 1 & 3;
    if (kind == 3 || header >> 3 > 128 << 10) return;
    used += 3 + (kind == 1 ? 1 : header >> 3);
    if (header & 1) {
      found[blockIdx.x] = used;
      return;
    }
  }
}

// ---- Checksums. The results begin as zeros. ----

struct Checked {
  const u8 *start;
  i64 nbytes, segment_bytes, parameter;
};

// Polynomials over GF(2) have x^0 in their highest bit.
__device__ u32 times_x(u32 a, u32 modulus) { return a >> 1 ^ (a & 1 ? modulus : 0); }

__device__ u32 product(u32 a, u32 b, u32 modulus) {
  u32 sum = 0;
  for (; a; a <<= 1, b = times_x(b, modulus)) sum ^= a >> 31 ? b : 0;
  return sum;
}

// A CRC before its last inversion. It is linear: each segment adds its own, moved up by the bytes
// that follow. The parameter is the polynomial.
extern "C" __global__ void crc(const Checked *rows, u64 *found) {
  const Checked row = rows[blockIdx.x];
  const u32 modulus = row.parameter;
  SHARE(segment, row.nbytes / row.segment_bytes + 1) {
    const i64 begin = segment * row.segment_bytes, end = min(begin + row.segment_bytes, row.nbytes);
    u32 sum = segment ? 0 : ~0u;
    for (i64 i = begin; i < end; i++) {
      sum ^= row.start[i];
      for (int bit = 0; bit < 8; bit++) sum = times_x(sum, modulus);
    }
    u32 power = 1u << 23; // x^8
    for (i64 rest = row.nbytes - end; rest; rest >>= 1, power = product(power, power, modulus))
      if (rest & 1) sum = product(sum, power, modulus);
    atomicXor(&found[blockIdx.x], (u64)sum);
  }
}

// The sum of the words, and that of the running sums up to a multiple of the modulus, which is the
// parameter. Adler's words are bytes, and Fletcher's big-endian pairs.
extern "C" __global__ void running_sums(const Checked *rows, u64 *found) {
  const Checked row = rows[blockIdx.x];
  const i64 modulus = row.parameter, width = modulus == 65535 ? 2 : 1;
  SHARE(segment, row.nbytes / row.segment_bytes + 1) {
    const i64 begin = segment * row.segment_bytes, end = min(begin + row.segment_bytes, row.nbytes);
    u64 first = 0, second = 0;
    for (i64 i = begin; i < end; i += width) {
      first += width == 1 ? row.start[i] : row.start[i] << 8 | (i + 1 < end ? row.start[i + 1] : 0);
      second += first;
    }
    atomicAdd(&found[2 * blockIdx.x], first);
    second += first * ((row.nbytes - end + width - 1) / width);
    atomicAdd(&found[2 * blockIdx.x + 1], second % modulus);
  }
}

constexpr u64 P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
              P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

__device__ u64 rotated(u64 value, int bits) { return value << bits | value >> (64 - bits); }
__device__ u64 mixed(u64 lane, u64 word) { return rotated(lane + word * P2, 31) * P1; }

// XXH64 with the seed 0, of which a Zstandard frame keeps the low half. One thread to a row.
extern "C" __global__ void xxh64(const Span *rows, u64 *found) {
  const Span row = rows[blockIdx.x];
  const u8 *at = row.start, *end = at + row.nbytes;
  u64 hash = P5;
  if (row.nbytes >= 32) {
    u64 lanes[] = {P1 + P2, P2, 0, 0 - P1};
    // A lone thread waits for each load, unless many are asked for before any is needed.
    for (; (u64)at % 8 == 0 && end - at >= 256; at += 256) {
      u64 words[32];
#pragma unroll
      for (int i = 0; i < 32; i++) words[i] = ((const u64 *)at)[i];
#pragma unroll
      for (int i = 0; i < 32; i++) lanes[i % 4] = mixed(lanes[i % 4], words[i]);
    }
    for (; end - at >= 32; at += 32)
      for (int i = 0; i < 4; i++) lanes[i] = mixed(lanes[i], little_endian(at + 8 * i, 8));
    hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
    for (int i = 0; i < 4; i++) hash = (hash ^ mixed(0, lanes[i])) * P1 + P4;
  }
  hash += row.nbytes;
  for (; end - at >= 8; at += 8) hash = rotated(hash ^ mixed(0, little_endian(at, 8)), 27) * P1 + P4;
  for (; end - at >= 4; at += 4) hash = rotated(hash ^ little_endian(at, 4) * P1, 23) * P2 + P3;
  for (; at < end; at++) hash = rotated(hash ^ *at * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  found[blockIdx.x] = hash ^ hash >> 32;
}
