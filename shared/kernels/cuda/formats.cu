// ggml's formats, as blocks of 256 weights. Each multiplies a quarter of a block with 64 inputs of 8 bits.

// Four runs of 16 inputs.
struct Inputs {
    int levels[4][4];
    float scales[4];
};

// A block of weights in shared memory, aligned to two bytes, and which quarter of it is wanted.
struct Quarter {
    const unsigned * memory;
    int start, index;

    __device__ unsigned byte(int at) const { return reinterpret_cast<const unsigned char *>(memory)[start + at]; }
    __device__ unsigned short pair(int at) const { return reinterpret_cast<const unsigned short *>(memory)[(start + at) / 2]; }

    // It reads one word too many.
    template <int COUNT>
    __device__ void words(unsigned (&to)[COUNT], int at) const {
        const unsigned * from = memory + ((start + at) >> 2);
#pragma unroll
        for (int i = 0; i < COUNT; i++) to[i] = __funnelshift_r(from[i], from[i + 1], ((start + at) & 3) * 8);
    }
};

// A run's product with one field of each of 16 bytes.
__device__ inline int field_product(const unsigned * bytes, int bits, int shift, const int * levels) {
    const unsigned mask = ((1u << bits) - 1) * 0x01010101 << shift;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) sum = mixed_dp4a(bytes[i] & mask, levels[i], sum);
    return sum >> shift;
}

__device__ inline int run_sum(const int * levels) {
    const unsigned ones[4] = {~0u, ~0u, ~0u, ~0u};
    return field_product(ones, 1, 0, levels);
}

struct Format {
    // How many words of the codebook's grid it reads.
    static constexpr int GRID = 0;
};

// Which of a block's 16 runs a quarter has: four in a row, or every other one of a half.
struct InOrder : Format {
    __device__ static int run(int quarter, int i) { return 4 * quarter + i; }
};
struct Alternating : Format {
    __device__ static int run(int quarter, int i) { return quarter / 2 * 8 + 2 * i + quarter % 2; }
};

// High bits (32 bytes), low pairs of bits (64), 6-bit scales (12), the block's scale.
struct Q3_K : Alternating {
    static constexpr int BYTES = 110;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook &) {
        const int half = q.index / 2, odd = q.index % 2;
        unsigned high[4], low[4], tail[4];
        q.words(high, 16 * odd);
        q.words(low, 32 + 16 * q.index);
        q.words(tail, 96);
        const unsigned nibbles = __byte_perm(tail[0], tail[1], 0x6420 + odd * 0x1111) >> 4 * half, tops = tail[2] >> (4 * half + 8 * odd);
        const unsigned scales = (nibbles & 0x0f0f0f0f) | (__byte_perm(tops, tops >> 2, 0x6420) << 4 & 0x30303030);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int * levels = x.levels[i];
            const int whole = field_product(low, 2, 2 * i, levels) + 4 * (field_product(high, 1, 4 * half + i, levels) - run_sum(levels));
            sum += x.scales[i] * (whole * (int(scales >> 8 * i & 63) - 32));
        }
        return sum * from_half(tail[3]);
    }
};

// The block's scale and offset, 6-bit scales and offsets (12 bytes), in Q5_K fifth bits (32), nibbles (128).
template <bool FIFTH>
struct NibblesK : InOrder {
    static constexpr int BYTES = FIFTH ? 176 : 144;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook &) {
        const int at = 4 + q.index % 2 * 2;
        const auto six_bits = [&](unsigned early, unsigned late) { return q.index < 2 ? early & 0x3f3f : (late & 0x0f0f) | (early >> 2 & 0x3030); };
        const unsigned scales = six_bits(q.pair(at), q.pair(at + 8)), offsets = six_bits(q.pair(at + 4), q.pair(at + 8) >> 4);
        const unsigned * block = q.memory + q.start / 4, * nibbles = block + (FIFTH ? 12 : 4) + 8 * q.index;
        float sum = 0, lowered = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int whole = field_product(nibbles + i % 2 * 4, 4, i / 2 * 4, x.levels[i]);
            if (FIFTH) whole += 16 * field_product(block + 4 + i % 2 * 4, 1, 2 * q.index + i / 2, x.levels[i]);
            sum += x.scales[i] * (whole * int(scales >> i / 2 * 8 & 63));
            lowered += x.scales[i] * (run_sum(x.levels[i]) * int(offsets >> i / 2 * 8 & 63));
        }
        return sum * from_half(q.pair(0)) - lowered * from_half(q.pair(2));
    }
};

using Q4_K = NibblesK<false>;
using Q5_K = NibblesK<true>;

// Nibbles (128 bytes), high pairs of bits (64), signed scales (16), the block's scale.
struct Q6_K : Alternating {
    static constexpr int BYTES = 210;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook &) {
        unsigned low[2][4], high[4];
        q.words(low[0], q.index / 2 * 64 + q.index % 2 * 16);
        q.words(low[1], q.index / 2 * 64 + q.index % 2 * 16 + 32);
        q.words(high, 128 + 16 * q.index);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int * levels = x.levels[i];
            const int whole = field_product(low[i % 2], 4, i / 2 * 4, levels) + 16 * field_product(high, 2, 2 * i, levels) - 32 * run_sum(levels);
            sum += x.scales[i] * (whole * static_cast<signed char>(q.byte(192 + run(q.index, i))));
        }
        return sum * from_half(q.pair(208));
    }
};

// Four magnitudes, of which none is zero, with the lowest four of `signs`.
__device__ inline int with_signs(unsigned magnitudes, unsigned signs) {
    // A one in each byte that is to be negated. Nothing carries.
    const unsigned negative = (signs & 15) * 0x00204081 & 0x01010101;
    return (magnitudes ^ negative * 255) + negative;
}

// The lowest seven bits, and an eighth that makes the count of minuses even.
__device__ inline unsigned eight_signs(unsigned seven) {
    return (seven & 127) | (__popc(seven & 127) & 1) << 7;
}

// The block's scale, a code for every four weights (64 bytes), and for every 32 a word: four times 7 signs, and a scale.
// A word of the grid is a code's four magnitudes.
struct IQ3_XXS : InOrder {
    static constexpr int BYTES = 98, GRID = 256;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook & book) {
        unsigned codes[4], extras[2];
        q.words(codes, 2 + 16 * q.index);
        q.words(extras, 66 + 8 * q.index);
        int wholes[2] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const unsigned signs = eight_signs(extras[i / 8] >> i / 2 % 4 * 7) >> i % 2 * 4;
            wholes[i / 8] = __dp4a(with_signs(book.grid[codes[i / 4] >> i % 4 * 8 & 255], signs), x.levels[i / 4][i % 4], wholes[i / 8]);
        }
        const auto scaled = [&](int i) { return x.scales[2 * i] * (wholes[i] * int(extras[i] >> 27 | 1)); };
        return (scaled(0) + scaled(1)) * 0.25f * from_half(q.pair(0));
    }
};

// The block's scale, a code for every four weights (64 bytes), their ninth bits (8), signs (32), a scale for every 32 (4).
struct IQ3_S : InOrder {
    static constexpr int BYTES = 110, GRID = 512;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook & book) {
        unsigned codes[4], signs[2];
        q.words(codes, 2 + 16 * q.index);
        q.words(signs, 74 + 8 * q.index);
        const unsigned ninths = q.pair(66 + 2 * q.index), scales = q.byte(106 + q.index);
        int wholes[2] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const unsigned code = (codes[i / 4] >> i % 4 * 8 & 255) | (ninths >> i & 1) << 8;
            wholes[i / 8] = __dp4a(with_signs(book.grid[code], signs[i / 8] >> i % 8 * 4), x.levels[i / 4][i % 4], wholes[i / 8]);
        }
        const auto scaled = [&](int i) { return x.scales[2 * i] * (wholes[i] * int(2 * (scales >> 4 * i & 15) + 1)); };
        return (scaled(0) + scaled(1)) * from_half(q.pair(0));
    }
};

// The formats of two bits have a code and signs for every eight weights, and a scale of four bits for each run. Half a word
// of the grid is a code: each nibble picks two of the codebook's first levels, for one of the first four weights and one of
// the last. `Fields` finds a quarter's codes, signs and scales.
template <class Fields>
struct TwoBits : InOrder {
    static constexpr int BYTES = Fields::BYTES, GRID = Fields::CODES / 2;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook & book) {
        const Fields fields(q);
        float sum = 0;
#pragma unroll
        for (int run = 0; run < 4; run++) {
            int whole = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int eight = 2 * run + i / 2;
                const unsigned picks = reinterpret_cast<const unsigned short *>(book.grid)[fields.code(eight)] >> i % 2 * 2 & 0x3333;
                whole = __dp4a(with_signs(__byte_perm(book.levels[0], 0, picks), fields.signs(eight) >> i % 2 * 4), x.levels[run][i], whole);
            }
            sum += x.scales[run] * (whole * int(2 * fields.scale(run) + 1));
        }
        return sum * 0.125f * from_half(q.pair(0));
    }
};

// The block's scale, and for every 32 weights two words: four codes; four times 7 signs, and a scale.
struct FieldsXXS {
    static constexpr int BYTES = 66, CODES = 256;
    unsigned words[4];

    __device__ FieldsXXS(const Quarter & q) { q.words(words, 2 + 16 * q.index); }
    __device__ unsigned code(int i) const { return words[i / 4 * 2] >> i % 4 * 8 & 255; }
    __device__ unsigned signs(int i) const { return eight_signs(words[i / 4 * 2 + 1] >> i % 4 * 7); }
    __device__ unsigned scale(int run) const { return words[run | 1] >> 28; }
};

// The block's scale, codes of nine bits each with 7 signs (64 bytes), scales (8).
struct FieldsXS {
    static constexpr int BYTES = 74, CODES = 512;
    unsigned words[4], scales;

    __device__ FieldsXS(const Quarter & q) : scales(q.pair(66 + 2 * q.index)) { q.words(words, 2 + 16 * q.index); }
    __device__ unsigned code(int i) const { return words[i / 2] >> i % 2 * 16 & 511; }
    __device__ unsigned signs(int i) const { return eight_signs(words[i / 2] >> (i % 2 * 16 + 9)); }
    __device__ unsigned scale(int run) const { return scales >> 4 * run & 15; }
};

// The block's scale, codes (32 bytes), signs (32), the codes' high pairs of bits (8), scales (8).
struct FieldsS {
    static constexpr int BYTES = 82, CODES = 1024;
    unsigned low[2], all_signs[2], high, scales;

    __device__ FieldsS(const Quarter & q) : high(q.pair(66 + 2 * q.index)), scales(q.pair(74 + 2 * q.index)) {
        q.words(low, 2 + 8 * q.index), q.words(all_signs, 34 + 8 * q.index);
    }
    __device__ unsigned code(int i) const { return (low[i / 4] >> i % 4 * 8 & 255) | (high >> 2 * i & 3) << 8; }
    __device__ unsigned signs(int i) const { return all_signs[i / 4] >> i % 4 * 8; }
    __device__ unsigned scale(int run) const { return scales >> 4 * run & 15; }
};

using IQ2_XXS = TwoBits<FieldsXXS>;
using IQ2_XS = TwoBits<FieldsXS>;
using IQ2_S = TwoBits<FieldsS>;

// The codebook's levels for the four lowest nibbles.
__device__ inline int look_up(unsigned codes, const unsigned * levels) {
    const unsigned within = codes & 0x7777;
    return __byte_perm(__byte_perm(levels[0], levels[1], within), __byte_perm(levels[2], levels[3], within), 0x3210 | (codes >> 1 & 0x4444));
}

// The product of 32 codes with one half of the inputs. A byte's two codes belong to the same place in two runs.
__device__ inline int coded_product(const unsigned (&codes)[4], const Inputs & x, int half, const Codebook & book) {
    int whole = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned first = x.levels[2 * half][i], second = x.levels[2 * half + 1][i];
        whole = __dp4a(look_up(codes[i], book.levels), int(__byte_perm(first, second, 0x5140)), whole);
        whole = __dp4a(look_up(codes[i] >> 16, book.levels), int(__byte_perm(first, second, 0x7362)), whole);
    }
    return whole;
}

// The block's scale, 6-bit scales (2 bytes of high bits, 4 of low), codes of four bits (128).
struct IQ4_XS : InOrder {
    static constexpr int BYTES = 136;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook & book) {
        const uint2 * codes = reinterpret_cast<const uint2 *>(q.memory) + q.start / 8 + 1 + 4 * q.index;
        const unsigned low = q.byte(4 + q.index), high = q.pair(2) >> 4 * q.index;
        const auto scaled = [&](int i) {
            const unsigned words[4] = {codes[2 * i].x, codes[2 * i].y, codes[2 * i + 1].x, codes[2 * i + 1].y};
            return x.scales[2 * i] * (coded_product(words, x, i, book) * (int((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) - 32));
        };
        return (scaled(0) + scaled(1)) * from_half(q.pair(0));
    }
};

// Eight of ggml's blocks of 32 weights. `Small` multiplies the one at a byte with one half of the inputs.
template <class Small>
struct Eightfold : InOrder {
    static constexpr int BYTES = 8 * Small::BYTES;

    __device__ static float product(const Quarter & q, const Inputs & x, const Codebook & book) {
        const auto scaled = [&](int half) { return x.scales[2 * half] * Small::product(q, (2 * q.index + half) * Small::BYTES, x, half, book); };
        return scaled(0) + scaled(1);
    }
};

// A scale, and 32 signed bytes.
struct SmallQ8 {
    static constexpr int BYTES = 34;

    __device__ static float product(const Quarter & q, int at, const Inputs & x, int half, const Codebook &) {
        unsigned levels[8];
        q.words(levels, at + 2);
        int whole = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) whole = __dp4a(int(levels[i]), x.levels[2 * half + i / 4][i % 4], whole);
        return whole * from_half(q.pair(at));
    }
};

// A scale, and nibbles: the low ones for the first run, and the high ones for the second.
struct SmallQ4 {
    static constexpr int BYTES = 18;

    __device__ static float product(const Quarter & q, int at, const Inputs & x, int half, const Codebook &) {
        unsigned nibbles[4];
        q.words(nibbles, at + 2);
        const auto of_run = [&](int i) { return field_product(nibbles, 4, 4 * i, x.levels[2 * half + i]) - 8 * run_sum(x.levels[2 * half + i]); };
        return (of_run(0) + of_run(1)) * from_half(q.pair(at));
    }
};

// A scale, and codes of four bits. The scale is a half, or one byte: a power of two, with a bias of 128.
template <int SCALE_BYTES>
struct SmallCoded {
    static constexpr int BYTES = SCALE_BYTES + 16;

    __device__ static float product(const Quarter & q, int at, const Inputs & x, int half, const Codebook & book) {
        unsigned codes[4];
        q.words(codes, at + SCALE_BYTES);
        return coded_product(codes, x, half, book) * (SCALE_BYTES == 2 ? from_half(q.pair(at)) : 0.5f * __int_as_float(q.byte(at) << 23));
    }
};

using Q8_0 = Eightfold<SmallQ8>;
using Q4_0 = Eightfold<SmallQ4>;
using IQ4_NL = Eightfold<SmallCoded<2>>;
using MXFP4 = Eightfold<SmallCoded<1>>;
