// ggml's formats, as blocks of 256 weights. A thread reads a *quarter* of a block, which is four *runs* of 16 weights.

// A run's levels, a byte each. A weight is (level - ZERO) * scale + offset, where ZERO is the format's.
struct Run {
    unsigned words[4];
};

// Those of a quarter's runs, or of each two that share them.
struct Scales {
    float scales[4], offsets[4];
};

// A block of weights in shared memory, aligned as in its file, and which quarter of it is wanted.
struct Quarter {
    const unsigned * memory;
    int start, index;

    __device__ unsigned byte(int at) const { return reinterpret_cast<const unsigned char *>(memory)[start + at]; }
    __device__ unsigned short pair(int at) const { return aligned<unsigned short>(at); }
    __device__ float half(int at) const { return from_half(pair(at)); }

    // It reads one word too many.
    template <int COUNT>
    __device__ void words(unsigned (&to)[COUNT], int at) const {
        const unsigned * from = memory + ((start + (at & 3)) >> 2) + (at >> 2);
#pragma unroll
        for (int i = 0; i < COUNT; i++) to[i] = __funnelshift_r(from[i], from[i + 1], (start + (at & 3)) * 8);
    }

    // The block and `at` must be aligned for it.
    template <class Vector>
    __device__ Vector aligned(int at) const {
        return *reinterpret_cast<const Vector *>(reinterpret_cast<const char *>(memory) + start + at);
    }
};

// `bits` bits of each byte, from bit `from` on, moved to bit `to`.
__device__ inline unsigned field(unsigned bytes, int bits, int from, int to = 0) {
    return (from > to ? bytes >> (from - to) : bytes << (to - from)) & ((1u << bits) - 1) * 0x01010101 << to;
}

// A codebook as one thread reads it. The grid lies in shared memory, with a word for each code.
struct Book {
    const unsigned * levels;
    unsigned grid, stride;  // its address there, and the bytes between two codes

    __device__ unsigned entry(unsigned code) const { return shared_word(grid + code * stride); }
    // That of the i-th byte of `codes`.
    __device__ unsigned entry(unsigned codes, int i) const { return shared_word(__dp4a(codes, stride << 8 * i, grid)); }
};

struct Format {
    // How many codes its grid has, and how many runs in a row share a scale. Unsigned levels are below twice MIDDLE.
    static constexpr int CODES = 0, ALIKE = 2, ZERO = 0, MIDDLE = 128;
    static constexpr bool IS_SIGNED = false, HAS_OFFSET = false;

    __device__ static unsigned entry(const Codebook & given, int code) { return given.grid[code]; }
    // Which of a block's 16 runs is a quarter's i-th.
    __device__ static int place(int quarter, int i) { return 4 * quarter + i; }
    // The bit of its byte at which a level of that run begins.
    __device__ static int shift(int) { return 0; }
};

struct Signed : Format {
    static constexpr bool IS_SIGNED = true;
};

// A quarter has every other run of a half.
struct Alternating : Format {
    static constexpr int ALIKE = 1;

    __device__ static int place(int quarter, int i) { return quarter / 2 * 8 + 2 * i + quarter % 2; }
};

// High bits (32 bytes), low pairs of bits (64), 6-bit scales (12), the block's scale.
struct Q3_K : Alternating {
    static constexpr int BYTES = 110, ZERO = 4, MIDDLE = ZERO;

    __device__ static Scales scales(const Quarter & q) {
        const int half = q.index / 2, odd = q.index % 2;
        unsigned tail[4];
        q.words(tail, 96);
        const unsigned nibbles = __byte_perm(tail[0], tail[1], 0x6420 + odd * 0x1111) >> 4 * half, tops = tail[2] >> (4 * half + 8 * odd);
        const unsigned four = field(nibbles, 4, 0) | field(__byte_perm(tops, tops >> 2, 0x6420), 2, 0, 4);
        const auto of = [&, whole = from_half(tail[3])](int i) { return whole * (int(four >> 8 * i & 255) - 32); };
        return {{of(0), of(1), of(2), of(3)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book &) {
        unsigned high[4], low[4];
        q.words(high, 16 * (q.index % 2));
        q.words(low, 32 + 16 * q.index);
        const auto of = [&](int w) { return field(low[w], 2, 2 * i) | field(high[w] >> q.index / 2 * 4, 1, i, 2); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// The block's scale and offset, 6-bit scales and offsets (12 bytes), in Q5_K fifth bits (32), nibbles (128).
template <bool FIFTH>
struct NibblesK : Format {
    static constexpr int BYTES = FIFTH ? 176 : 144, MIDDLE = FIFTH ? 16 : 8;
    static constexpr bool HAS_OFFSET = true;

    __device__ static int shift(int i) { return FIFTH ? 0 : i / 2 * 4; }

    // The block's scale and offset as halves, and a byte for each of their multiples: two scales, and then two offsets.
    __device__ static uint2 factors(const Quarter & q) {
        const uint4 head = q.aligned<uint4>(0);
        const unsigned picks = 0x5410 + q.index % 2 * 0x2222, early = permute_bytes(head.y, head.z, picks), late = permute_bytes(head.w, head.w >> 4, picks);
        return {head.x ^ 0x80000000, q.index < 2 ? field(early, 6, 0) : field(late, 4, 0) | field(early, 2, 6, 4)};
    }

    __device__ static Scales scales(const Quarter & q) {
        const auto [both, four] = factors(q);
        const float scale = from_half(both), offset = from_half(both >> 16);
        return {{scale * (four & 255), scale * (four >> 8 & 255)}, {offset * (four >> 16 & 255), offset * (four >> 24)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book &) {
        const uint4 low = q.aligned<uint4>((FIFTH ? 48 : 16) + 32 * q.index + i % 2 * 16), high = FIFTH ? q.aligned<uint4>(16 + i % 2 * 16) : uint4{};
        const auto of = [&](unsigned nibbles, unsigned fifths) { return field(nibbles, 4, i / 2 * 4, shift(i)) | field(fifths >> 2 * q.index, 1, i / 2, 4); };
        return {of(low.x, high.x), of(low.y, high.y), of(low.z, high.z), of(low.w, high.w)};
    }
};

using Q4_K = NibblesK<false>;
using Q5_K = NibblesK<true>;

// Nibbles (128 bytes), high pairs of bits (64), signed scales (16), the block's scale.
struct Q6_K : Alternating {
    static constexpr int BYTES = 210, ZERO = 32, MIDDLE = ZERO;

    __device__ static Scales scales(const Quarter & q) {
        const auto of = [&, whole = q.half(208)](int i) { return whole * static_cast<signed char>(q.byte(192 + place(q.index, i))); };
        return {{of(0), of(1), of(2), of(3)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book &) {
        unsigned low[4], high[4];
        q.words(low, q.index / 2 * 64 + q.index % 2 * 16 + i % 2 * 32);
        q.words(high, 128 + 16 * q.index);
        const auto of = [&](int w) { return field(low[w], 4, i / 2 * 4) | field(high[w], 2, 2 * i, 4); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// Four magnitudes, of which none is zero. Those are negated whose byte of `signs` has its top bit.
__device__ inline unsigned with_signs(unsigned magnitudes, unsigned signs) {
    const unsigned negative = permute_bytes(signs, 0, 0xba98);
    return (magnitudes & ~negative) | ((0x01010100 - magnitudes) & negative);
}

// Such `signs`, from one half of the lowest eight bits. Nothing carries.
__device__ inline unsigned of_eight(unsigned bits, int half) {
    return (bits & 15 << 4 * half) * (0x10204080 >> 4 * half);
}

// The same from seven, with an eighth that makes the count of minuses even.
__device__ inline unsigned of_seven(unsigned bits, int half) {
    return (bits & 127) * (0x10204080 >> 4 * half) + (half ? unsigned(__popc(bits & 127)) << 31 : 0);
}

// The block's scale, a code for every four weights (64 bytes), and for every 32 a word: four times 7 signs, and a scale.
// A word of the grid is a code's four magnitudes.
struct IQ3_XXS : Signed {
    static constexpr int BYTES = 98, CODES = 256;

    __device__ static Scales scales(const Quarter & q) {
        const auto of = [&, whole = 0.25f * q.half(0)](int i) { return whole * (q.byte(69 + 8 * q.index + 4 * i) >> 3 | 1); };
        return {{of(0), of(1)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book & book) {
        unsigned codes[4], extras[2];
        q.words(codes, 2 + 16 * q.index);
        q.words(extras, 66 + 8 * q.index);
        const auto of = [&](int w) { return with_signs(book.entry(codes[i], w), of_seven(extras[i / 2] >> (i % 2 * 2 + w / 2) * 7, w % 2)); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// The block's scale, a code for every four weights (64 bytes), their ninth bits (8), signs (32), a scale for every 32 (4).
struct IQ3_S : Signed {
    static constexpr int BYTES = 110, CODES = 512;

    __device__ static Scales scales(const Quarter & q) {
        const auto of = [&, whole = q.half(0)](int i) { return whole * (2 * (q.byte(106 + q.index) >> 4 * i & 15) + 1); };
        return {{of(0), of(1)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book & book) {
        unsigned codes[4], signs[2];
        q.words(codes, 2 + 16 * q.index);
        q.words(signs, 74 + 8 * q.index);
        // One in each byte.
        const unsigned ninths = (q.pair(66 + 2 * q.index) >> 4 * i & 15) * 0x00204081;
        const auto of = [&](int w) { return with_signs(book.entry(__byte_perm(codes[i], ninths, 0x40 + w * 0x11) & 511), of_eight(signs[i / 2] >> (i % 2 * 2 + w / 2) * 8, w % 2)); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// The formats of two bits have a code and signs for every eight weights, and a scale of four bits for each run. Half a word
// of the grid is a code: each nibble picks two of the codebook's first levels, for one of the first four weights and one of
// the last. `Fields` finds a quarter's codes, signs and scales.
template <class Fields>
struct TwoBits : Signed {
    static constexpr int BYTES = Fields::BYTES, CODES = Fields::CODES, ALIKE = 1;

    __device__ static unsigned entry(const Codebook & given, int code) {
        const unsigned picks = given.grid[code / 2] >> code % 2 * 16;
        return (picks & 0x3333) | (picks << 14 & 0x33330000);
    }

    __device__ static Scales scales(const Quarter & q) {
        const auto of = [fields = Fields(q), whole = 0.125f * q.half(0)](int i) { return whole * (2 * fields.scale(i) + 1); };
        return {{of(0), of(1), of(2), of(3)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book & book) {
        const Fields fields(q);
        Run run;
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const unsigned picks = book.entry(fields.code(2 * i + w / 2)) >> w % 2 * 16;
            run.words[w] = with_signs(permute_bytes(book.levels[0], 0, picks), fields.signs(2 * i + w / 2, w % 2));
        }
        return run;
    }
};

// The block's scale, and for every 32 weights two words: four codes; four times 7 signs, and a scale.
struct FieldsXXS {
    static constexpr int BYTES = 66, CODES = 256;
    unsigned words[4];

    __device__ FieldsXXS(const Quarter & q) { q.words(words, 2 + 16 * q.index); }
    __device__ unsigned code(int i) const { return words[i / 4 * 2] >> i % 4 * 8 & 255; }
    __device__ unsigned signs(int i, int half) const { return of_seven(words[i / 4 * 2 + 1] >> i % 4 * 7, half); }
    __device__ unsigned scale(int run) const { return words[run | 1] >> 28; }
};

// The block's scale, codes of nine bits each with 7 signs (64 bytes), scales (8).
struct FieldsXS {
    static constexpr int BYTES = 74, CODES = 512;
    unsigned words[4], scales;

    __device__ FieldsXS(const Quarter & q) : scales(q.pair(66 + 2 * q.index)) { q.words(words, 2 + 16 * q.index); }
    __device__ unsigned code(int i) const { return words[i / 2] >> i % 2 * 16 & 511; }
    __device__ unsigned signs(int i, int half) const { return of_seven(words[i / 2] >> (i % 2 * 16 + 9), half); }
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
    __device__ unsigned signs(int i, int half) const { return of_eight(all_signs[i / 4] >> i % 4 * 8, half); }
    __device__ unsigned scale(int run) const { return scales >> 4 * run & 15; }
};

using IQ2_XXS = TwoBits<FieldsXXS>;
using IQ2_XS = TwoBits<FieldsXS>;
using IQ2_S = TwoBits<FieldsS>;

// A run's levels from the codebook. A byte's two codes belong to the same place in two runs.
__device__ inline Run coded_run(const unsigned (&codes)[4], int i, const Book & book) {
    const auto of = [&](int w) {
        const unsigned * levels = book.levels, within = codes[w] & 0x77777777, sides = mask_and_flip(codes[w] >> 1, 0x44444444, 0x32103210);
        const auto four = [&](int from) {
            return permute_bytes(permute_bytes(levels[0], levels[1], within >> from), permute_bytes(levels[2], levels[3], within >> from), sides >> from);
        };
        return __byte_perm(four(0), four(16), i % 2 ? 0x7531 : 0x6420);
    };
    return {of(0), of(1), of(2), of(3)};
}

// The block's scale, 6-bit scales (2 bytes of high bits, 4 of low), codes of four bits (128).
struct IQ4_XS : Signed {
    static constexpr int BYTES = 136;

    __device__ static Scales scales(const Quarter & q) {
        const uint2 head = q.aligned<uint2>(0);
        const unsigned low = head.y >> 8 * q.index, high = head.x >> (16 + 4 * q.index);
        const auto of = [&, whole = from_half(head.x)](int i) { return whole * (int((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) - 32); };
        return {{of(0), of(1)}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book & book) {
        const uint2 first = q.aligned<uint2>(8 + 32 * q.index + i / 2 * 16), second = q.aligned<uint2>(16 + 32 * q.index + i / 2 * 16);
        return coded_run({first.x, first.y, second.x, second.y}, i, book);
    }
};

// The others are eight of ggml's blocks of 32 weights. This is where a quarter's first or second begins.
template <class Eightfold>
__device__ inline int small_block(const Quarter & q, int i) {
    return (2 * q.index + i) * (Eightfold::BYTES / 8);
}

// A scale, and 32 signed bytes.
struct Q8_0 : Signed {
    static constexpr int BYTES = 8 * 34;

    // A quarter begins at a word, and so do its second block's levels.
    __device__ static unsigned word(const Quarter & q, int i) { return q.aligned<unsigned>(68 * q.index + 4 * i); }

    __device__ static Scales scales(const Quarter & q) { return {{from_half(word(q, 0)), from_half(word(q, 8) >> 16)}}; }

    __device__ static Run run(const Quarter & q, int i, const Book &) {
        const auto of = [&](int w) { return i < 2 ? __funnelshift_r(word(q, 4 * i + w), word(q, 4 * i + w + 1), 16) : word(q, 4 * i + w + 1); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// A scale, and nibbles: the low ones for the first run, and the high ones for the second.
struct Q4_0 : Format {
    static constexpr int BYTES = 8 * 18, ZERO = 8, MIDDLE = ZERO;

    __device__ static int shift(int i) { return i % 2 * 4; }

    __device__ static Scales scales(const Quarter & q) { return {{q.half(small_block<Q4_0>(q, 0)), q.half(small_block<Q4_0>(q, 1))}}; }

    __device__ static Run run(const Quarter & q, int i, const Book &) {
        unsigned nibbles[4];
        q.words(nibbles, small_block<Q4_0>(q, i / 2) + 2);
        const auto of = [&](int w) { return field(nibbles[w], 4, shift(i), shift(i)); };
        return {of(0), of(1), of(2), of(3)};
    }
};

// A scale, and codes of four bits. The scale is a half, or one byte: a power of two, with a bias of 128.
template <int SCALE_BYTES>
struct Coded : Signed {
    static constexpr int BYTES = 8 * (SCALE_BYTES + 16);

    __device__ static Scales scales(const Quarter & q) {
        const auto of = [&](int at) { return SCALE_BYTES == 2 ? q.half(at) : 0.5f * __int_as_float(q.byte(at) << 23); };
        return {{of(small_block<Coded>(q, 0)), of(small_block<Coded>(q, 1))}};
    }

    __device__ static Run run(const Quarter & q, int i, const Book & book) {
        unsigned codes[4];
        q.words(codes, small_block<Coded>(q, i / 2) + SCALE_BYTES);
        return coded_run(codes, i, book);
    }
};

using IQ4_NL = Coded<2>;
using MXFP4 = Coded<1>;

// Threads index a grid each in its own way, which only shared memory does fast. Within BYTES it holds as many copies as it
// can: with one for each thread of a warp, none waits for another's bank.
template <class Format, int BYTES = 0>
struct SharedGrid {
    static constexpr int CODES = Format::CODES ? Format::CODES : 1, FITTING = Format::CODES ? BYTES / 4 / CODES : 0;
    static constexpr int COPIES = FITTING > WARP ? WARP : FITTING < 4 ? 1 : FITTING;

    alignas(16) unsigned entries[CODES * COPIES];

    // It may be read after the next barrier.
    __device__ Book fetch(const Codebook & given) {
#pragma unroll 4
        for (int i = threadIdx.x; i < Format::CODES * ((COPIES + 3) / 4); i += blockDim.x) {
            const unsigned entry = Format::entry(given, i / ((COPIES + 3) / 4));
            if (COPIES == 1) entries[i] = entry;
            else reinterpret_cast<uint4 *>(entries)[i] = {entry, entry, entry, entry};
        }
        return {given.levels, shared_address(entries + threadIdx.x % COPIES), 4 * COPIES};
    }
};

// How many chunks of 16 bytes hold so many bytes that begin at any even address, or at a multiple of 16 if they are one.
__device__ constexpr int chunks_of(int bytes) {
    return bytes % 16 ? (bytes + 29) / 16 : bytes / 16;
}

// The weights of a quarter's i-th run.
template <class Format>
__device__ inline void decode_run(float (&to)[16], const Quarter & q, int i, const Book & book) {
    const Scales all = Format::scales(q);
    const Run run = Format::run(q, i, book);
#pragma unroll
    for (int j = 0; j < 16; j++) {
        const unsigned char bits = run.words[j / 4] >> j % 4 * 8;
        const int level = Format::IS_SIGNED ? static_cast<signed char>(bits) : (bits >> Format::shift(i)) - Format::ZERO;
        to[j] = level * all.scales[i / Format::ALIKE] + all.offsets[i / Format::ALIKE];
    }
}
