// How cells come to shared memory, and from ggml's blocks to the tensor cores: values as halves, quantized keys as bytes.

// A warp copies one head of CELLS cells. Those from `present` on may hold anything, and arrive as zeros.
template <int TYPE, int CELLS, class Cells>
__device__ inline void copy_cells(uint4 * to, Cells from, int present) {
    constexpr int PIECES = HEAD_BYTES<TYPE> / 16;
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < CELLS / 4 * (PIECES / 8); i++) {
        const int cell = i / (PIECES / 8) * 4 + lane / 8, piece = i % (PIECES / 8) * 8 + lane % 8;
        start_copy(to + cell * PITCH<TYPE> + piece, from(cell) + piece * 16, cell < present);
    }
    if (PIECES % 8) {
        const char * last = from(lane) + (PIECES - 1) * 16;
        if (lane < CELLS) start_copy(to + lane * PITCH<TYPE> + PIECES - 1, last, lane < present);
    }
    end_copy_group();
}

// Each of these widens a level in both halves of `word`. As halves, 0x6400 + n is 1024 + n and 0x5400 + 16 n is 64 + n.
__device__ inline unsigned widen_low_nibbles(unsigned word, unsigned scale) {
    return scale_halves(mask_and_flip(word, 0x000f000f, 0x64006400), 0x64086408, scale);
}

__device__ inline unsigned widen_high_nibbles(unsigned word, unsigned scale) {
    return scale_halves(mask_and_flip(word, 0x00f000f0, 0x54005400), 0x54805480, scale);
}

__device__ inline unsigned widen_bytes(unsigned word, unsigned scale) {
    return scale_halves(mask_and_flip(word, 0x00ff00ff, 0x64806480), 0x64806480, scale);
}

// A quarter of a quantized head: two blocks, which together begin and end on a word.
template <int TYPE>
struct Quarter {
    static constexpr int WORDS = HEAD_BYTES<TYPE> / 16;
    unsigned words[WORDS];

    __device__ Quarter(const uint4 * head, int index) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) words[i] = reinterpret_cast<const unsigned *>(head)[index * WORDS + i];
    }

    // Its numbers from 8 * index on, as halves. A block has as many pairs of bytes as the quarter has words.
    __device__ uint4 piece(int index) const {
        const int block = index / 4 * WORDS, first = block + 1 + 4 * (index % (TYPE == Q4_0 ? 2 : 4));
        const unsigned scale = __byte_perm(words[block / 2], 0, block % 2 ? 0x3232 : 0x1010);
        unsigned pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const unsigned word = words[(first + i) / 2], spread = (first + i) % 2 ? 0x4342 : 0x4140;
            if (TYPE == Q8_0) pairs[i] = scale_halves(__byte_perm(word ^ 0x80808080, 0x64646464, spread), 0x64806480, scale);
            else if (index % 4 < 2) pairs[i] = widen_low_nibbles(__byte_perm(word, 0, spread), scale);
            else pairs[i] = widen_high_nibbles(__byte_perm(word, 0, spread), scale);
        }
        return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
};

// What a thread has of a quantized key that four neighbours share: eight levels of each block, and all the scales.
struct KeyLevels {
    static constexpr int PAIR_WORDS = HEAD_BYTES<KEY_TYPE> / 16, WORDS = KEY_TYPE == Q4_0 ? 1 : 2;
    unsigned words[8][WORDS], scale_pairs[4];

    // The levels of an even block begin in the middle of a word.
    __device__ KeyLevels(const uint4 * head) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const unsigned * from = reinterpret_cast<const unsigned *>(head) + pair * PAIR_WORDS, * own = from + threadIdx.x % 4;
            scale_pairs[pair] = __byte_perm(from[0], from[PAIR_WORDS / 2], 0x7610);
#pragma unroll
            for (int i = 0; i < WORDS; i++) {
                words[2 * pair][i] = __byte_perm(own[4 * i], own[4 * i + 1], 0x5432);
                words[2 * pair + 1][i] = own[PAIR_WORDS / 2 + 1 + 4 * i];
            }
        }
    }

    // Four from each half of the block. Nibbles come out 16 times too great, which the query's scale makes up for.
    __device__ unsigned bytes(int block, int half) const {
        if (KEY_TYPE != Q4_0) return words[block][half % WORDS];
        return mask_and_flip(words[block][0] << (half ? 0 : 4), 0xf0f0f0f0, 0x80808080);
    }

    __device__ float scale(int block) const {
        const float2 pair = unpack_halves(scale_pairs[block / 2]);
        return block % 2 ? pair.y : pair.x;
    }

    // What a score starts from, so that the offsets of `add_block` cancel.
    __device__ float first_score() const {
        float sum = scale(0);
#pragma unroll
        for (int block = 1; block < 8; block++) sum += scale(block);
        return sum * -OFFSET;
    }

    // An integer that is added to this float's bits is added to its value, which saves a conversion.
    static constexpr float OFFSET = 3 << 22;
};

// Adds one block's products to the scores of 16 keys and 8 queries. The thread's two keys have the scales `near` and `far`.
__device__ inline void add_block(float (&scores)[4], uint4 keys, unsigned query_low, unsigned query_high, float near, float far) {
    int products[4];
    multiply_bytes(products, keys, query_low, query_high, __float_as_int(KeyLevels::OFFSET));
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = fmaf(__int_as_float(products[i]), i < 2 ? near : far, scores[i]);
}
