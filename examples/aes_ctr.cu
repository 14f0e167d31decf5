// AES in counter mode, one block of 16 bytes for each thread.
//
// Words are big-endian, as in FIPS 197. `table` holds, for each byte x, the column
// (2 S[x], S[x], S[x], 3 S[x]) of which the other three are rotations.

__device__ unsigned rotated(unsigned word, int bits) { return word >> bits | word << (32 - bits); }

__device__ unsigned swapped(unsigned word) { return __byte_perm(word, 0, 0x0123); }

// Row r of `data` begins with the counter block (high, low) + first_blocks[r].
extern "C" __global__ void aes_ctr(
    const unsigned char* data, const long long* first_blocks, unsigned char* out, long long rows,
    long long row_bytes, const unsigned* table, const unsigned* round_keys, int rounds,
    unsigned long long high, unsigned long long low) {
    __shared__ unsigned columns[256];
    __shared__ unsigned keys[60];
    for (int i = threadIdx.x; i < 256; i += blockDim.x) columns[i] = table[i];
    for (int i = threadIdx.x; i < 4 * (rounds + 1); i += blockDim.x) keys[i] = round_keys[i];
    __syncthreads();

    const long long row_blocks = (row_bytes + 15) / 16;
    const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (thread >= rows * row_blocks) return;
    const long long row = thread / row_blocks, block = thread % row_blocks;

    const unsigned long long sum = low + first_blocks[row] + block;
    high += sum < low;
    unsigned state[4] = {(unsigned)(high >> 32), (unsigned)high, (unsigned)(sum >> 32), (unsigned)sum};
#pragma unroll
    for (int c = 0; c < 4; ++c) state[c] ^= keys[c];

    for (int round = 1; round <= rounds; ++round) {
        unsigned next[4];
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            const unsigned first = columns[state[c] >> 24];
            const unsigned second = columns[state[(c + 1) % 4] >> 16 & 0xFF];
            const unsigned third = columns[state[(c + 2) % 4] >> 8 & 0xFF];
            const unsigned fourth = columns[state[(c + 3) % 4] & 0xFF];
            // The last round mixes no columns, so it takes the plain S[x] out of each.
            next[c] = round < rounds
                ? first ^ rotated(second, 8) ^ rotated(third, 16) ^ rotated(fourth, 24)
                : (first << 8 & 0xFF000000) | (second & 0xFF0000) | (third & 0xFF00) | (fourth >> 8 & 0xFF);
        }
#pragma unroll
        for (int c = 0; c < 4; ++c) state[c] = next[c] ^ keys[4 * round + c];
    }

    const long long at = row * row_bytes + 16 * block;
    if (row_bytes % 16 == 0) {
        uint4 words = *(const uint4*)(data + at);
        words.x ^= swapped(state[0]);
        words.y ^= swapped(state[1]);
        words.z ^= swapped(state[2]);
        words.w ^= swapped(state[3]);
        *(uint4*)(out + at) = words;
        return;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        if (16 * block + i < row_bytes) out[at + i] = data[at + i] ^ state[i / 4] >> (24 - i % 4 * 8);
    }
}
