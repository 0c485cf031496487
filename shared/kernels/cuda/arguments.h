// What each kernel takes. The kernels include this file, and the crate has bindings of it. Strides count elements unless named bytes.

// Weights, one row after another.
struct Matrix {
    const char * data;
    long long row_bytes;
    int type;
};
// ggml's numbers.
enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q8_0 = 8, TYPE_BF16 = 30 };

// A block of a small product makes this many results for this many tokens.
enum { PRODUCT_ROWS = 4, PRODUCT_TOKENS = 4, PRODUCT_THREADS = 256 };

struct SmallProduct {
    Matrix weights;
    const float * input;  // [tokens][width]
    float * output;       // [tokens][rows]
    int width, rows, tokens;
};

// Mixes residual streams into a block's input, by gates of a low rank. A token's *parts* are each stream's products with
// the rows of `down`, then with those of `inject`, and then the factor of its norm.
enum { STREAMS = 4, MOST_RANK = 256, PART_TAIL = 8, MIX_WARPS = 8 };
struct StreamMix {
    Matrix down, inject, up;  // `inject` may have no data
    const float * streams;    // [tokens][STREAMS][width]
    const float * norm;       // [STREAMS][width]
    float * parts;            // [tokens][STREAMS][rank + PART_TAIL]
    float * output;           // [tokens][width]
    float * shares;           // [tokens][STREAMS]
    int width, rank, tokens;
    float epsilon;
};

// What a format's codes stand for. formats.cu says how each reads it. It comes last in an argument, so that a format
// with no grid can be compiled with a shorter one, which its launches then do not copy.
#ifndef GRID_WORDS
#define GRID_WORDS 512
#endif
struct Codebook {
    unsigned levels[4];  // sixteen bytes
    unsigned grid[GRID_WORDS];
};

// Values in halves are divided by SHRINK, so that no activation overflows. 32 quarters of blocks span a stripe of columns,
// and eight tokens are an *octet*.
enum { SHRINK = 16, STRIPE = 2048 };

// Inputs in 8 bits. Every 32 have a scale, which is a float whose lower half is their sum over SUM_SHRINK, as a half.
enum { SUM_SHRINK = 64 };
struct ByteRows {
    unsigned * levels;  // [rows][width / 4]
    unsigned * scales;  // [rows][width / 32]
};

// Makes a product's input, in halves or in bytes. Eight halves are a *chunk*; `chunk_place` says where each lies. Zeros
// fill their last stripe.
enum { ROUNDING_THREADS = STRIPE / 8 };
struct Rounding {
    const float * input;      // [tokens][width]
    const float * gate;       // as the input, which its SiLU or its sigmoid multiplies; may be null
    const float * norm;       // [width]: the weights of an RMS norm; may be null
    const float * head_norm;  // [HEAD]: those of each head's; may be null
    Matrix weigher;           // one row. If it has data, the sigmoid of its product with `weighed` is a factor.
    const float * weighed;    // [tokens][weighed_width]
    float * floats;           // [tokens][width]; may be null
    unsigned short * halves;  // null for bytes
    ByteRows bytes;
    int width, weighed_width, is_sigmoid;
    float epsilon;
};

// Up to four matrices in one format with one input. A *tile* is MATMUL_ROWS rows, and a stage holds one stripe of it.
enum { MATMUL_ROWS = 16, MATMUL_THREADS = 256, MATMUL_BLOCKS = 3, MOST_OCTETS = 4 };
struct Matmul {
    const char * weights[4];
    int tile_ends[4];  // the tiles of all matrices up to each
    const unsigned short * input;
    const float * addends[2];  // as the output; may be null
    float * output;            // [tokens][rows] of one matrix after another
    int width, tokens;
    Codebook codebook;
};

// A *pick* is one expert of one token. A *group* has up to TILE_TOKENS picks of one expert.
enum { TILE_ROWS = 128, TILE_TOKENS = 128, TILE_THREADS = 256 };
struct Group {
    int expert, first, count;
};

// The same for a prompt. With groups, the matrices are the first expert's, and the tokens are picks.
struct Tiled {
    const char * weights[4];
    int rows[4];
    long long expert_bytes;
    const Group * groups;  // may be null
    const int * picks;     // group after group
    ByteRows input;
    const float * addends[2];
    float * output;  // with groups, in halves over SHRINK
    int width, tokens, tile_tokens, picks_per_input;
    Codebook codebook;
};

// Rows of an embedding table, which may lie in pinned host memory.
enum { MOST_TABLE_WIDTH = 8192 };
struct LookUp {
    Matrix table;
    const int * tokens;
    float * output;  // [tokens][width]
    int width;
    Codebook codebook;
};

// A *screen* is an output matrix in two bits a weight. Token t is in *class* t % SCREEN_CLASSES, and a class's tokens lie in
// *slots*, 16 to a tile.
enum { SCREEN_CLASSES = 4096, MOST_SCREEN_SLOTS = 256, MOST_SCREEN_WIDTH = 5120, SCREEN_ROWS = 4, SCREEN_WARPS = 8 };
struct Screen {
    Matrix weights;
    unsigned * codes;     // [SCREEN_CLASSES][slots][width / 16], within a tile in the order of the tensor cores
    float * scales;       // [SCREEN_CLASSES][slots]
    const float * input;  // [rows][width]
    float * output;       // [2][rows][blocks]: each block's best logit, and then its token
    int width, vocabulary, slots, rows;
    Codebook codebook;
};

// Picks each token's likeliest experts.
enum { MOST_EXPERTS = 512, CHOICE_WARPS = 4 };
struct Choice {
    const float * logits;  // [tokens][experts]
    int * chosen;          // [tokens][used]
    float * shares;        // [tokens][used]: the softmax of their logits
    int experts, used, tokens;
};

enum { GROUPING_THREADS = 1024 };
struct Grouping {
    const int * chosen;
    Group * groups;  // those that are not needed get a count of zero
    int * picks;
    int pick_count, group_count;
};

// SwiGLU between the halves of a prompt's experts.
struct Gating {
    const unsigned short * input;  // [gate, up][chunks][8], over SHRINK
    ByteRows output;
    int chunks;
};

struct ExpertSum {
    const unsigned short * input;  // [tokens][used][width], over SHRINK
    const float * shares;          // [tokens][used]
    float * output;                // [tokens][width]
    int width, used;
};

// Starts the experts of a few tokens. A token's *route* has the experts' logits and the shared expert's, all without the
// factor of the input's norm, and then that factor.
struct Routing {
    Matrix router, weigher;
    Rounding rounding;
    float * routes;  // [tokens][experts + 2]
    int experts, tokens;
};

// Either half of those experts. A token has a *slot* for each that it uses, and may have a last one for the shared expert.
enum { ROUTED_WARPS = 8, MOST_SLOTS = 11, MOST_SUMMED_ROWS = 128 };
struct Routed {
    const char * weights[2], * shared[2];  // the first expert's and the shared one's: gate and up, one of them, or down
    long long expert_bytes;
    const float * routes;
    ByteRows input;        // first half only
    float * raised;        // [tokens][slots][gate, up][inner]: the first half's output, and the second's input
    const float * addend;  // second half only, as its output; may be null
    float * output;        // [tokens][rows]
    int rows, part_rows, matrices, tokens, experts, used, slots;
    unsigned shared_levels[4];
    Codebook codebook;
};

// A gated delta net has heads of this size, and convolves over this many tokens.
enum { HEAD = 128, TAPS = 4, CONVOLUTION_TOKENS = 8, STATE_COLUMNS = 32 };

// A recurrent state. Snapshot i is the state i tokens before the end, kept so that drafts can be taken back.
struct State {
    float * rows;
    long long stride;
    const int * from;  // [sequences]: the row to start from
    const int * to;    // [snapshot_count][sequences]: the rows to write
    int snapshot_count;
};

struct Convolution {
    State state;            // rows of [channels][TAPS - 1]
    const float * input;    // [sequences][tokens][channels]: the query heads, the key heads, the value heads
    const float * weights;  // [channels][TAPS]
    float * output;         // as the input
    int channels, tokens, normed_heads;
    float epsilon;
};

struct DeltaRule {
    State state;                       // rows of [heads][HEAD value columns][HEAD key rows]
    const float * mixed;               // the convolution's output
    const float * alpha, * beta;       // [sequences][tokens][heads], before their activations
    const float * alpha_bias, * rate;  // [heads]
    float * output;                    // [sequences][tokens][heads][HEAD]
    int heads, key_heads, tokens;
};

// The rule for a prompt goes through it in chunks. Rows of halves are padded, so that eight of them use all banks.
enum { CHUNK_TOKENS = 32, CHUNK_COLUMNS = 64, CHUNK_THREADS = 128 };
struct ChunkKeys {
    unsigned short keys[CHUNK_TOKENS][HEAD + 8], queries[CHUNK_TOKENS][HEAD + 8];
};
struct ChunkMix {
    unsigned short solved[CHUNK_TOKENS][CHUNK_TOKENS + 8];   // from what the tokens' values lack to what they write
    unsigned short scores[CHUNK_TOKENS][CHUNK_TOKENS + 8];   // how much each token reads of what each has written
    float decayed[CHUNK_TOKENS], remaining[CHUNK_TOKENS];    // the decay up to each token, and after it
};
struct ChunkStage {
    ChunkKeys keys;
    ChunkMix mix;
    float values[CHUNK_TOKENS][CHUNK_COLUMNS + 4];
};
struct ChunkedRule {
    DeltaRule rule;    // of one sequence, with one snapshot
    ChunkKeys * keys;  // [chunks][key_heads]
    ChunkMix * mixes;  // [chunks][heads]
};

// The indexer keeps one key for each *pool* of cells, and picks the pools whose keys score best with a token's queries.
enum { INDEX_HEADS = 4, INDEX_SIZE = 128, INDEX_ROTATED = 64, POOL = 4, PAGE_POOLS = 16, MOST_PICKS = 512, PICK_THREADS = 512 };
struct Indexer {
    State window;                  // rows of [POOL - 1][INDEX_SIZE]: the last tokens' keys
    const float * queries;         // [rows][INDEX_HEADS][INDEX_SIZE]. Null to store only.
    const float * keys;            // [rows][INDEX_SIZE]
    const float * query_norm, * key_norm;
    const int * positions;         // [4][rows]
    const int * pool_positions;    // [4][sequences][pools]: those of the first cell of each pool that the pass touches
    const int * pages, * frames;   // [sequences][table_stride]: the cells before this pass; then where each page's keys, or cells, are
    unsigned short * pooled;       // this layer's keys in page 0, in halves
    unsigned short * prepared;     // the queries in halves
    float * scores;                // [sequences][tile_tokens][reach][PAGE_POOLS]
    float * maxima;                // [sequences][tile_tokens][reach]
    int * picks;                   // [rows][2 + wanted]: see paged_sparse.cu
    long long page_stride;
    int table_stride, sequences, tokens, pools, wanted;
    int first_token, tile_tokens;  // those of each sequence that are scored together
    int reach;                     // no sequence has more pages
    int rope_sections[4];
    float rope_ratio, rope_scaling[5], epsilon;
};

struct BlockMaxima {
    const float * input;  // [blocks][size]
    float * output;       // [blocks]: its maximum, and the sum of its exponentials over the maximum's
    int size, blocks;
    int row_blocks, row_values;  // the rest of a row's blocks is padding
};

struct Ranking {
    const float * values;  // [rows][count][2], of which the first counts
    int * order;           // [rows][count]: the indices, by falling value
    int count;
};

enum { LIKELIEST_THREADS = 1024 };
struct Likeliest {
    const float * logits;  // [rows][count]
    const float * names;   // as the logits: the token of each. If null, that is its index.
    int * output;          // [rows]
    int count;
};

// Attention of all queries to all keys.
enum { ATTENTION_QUERIES = 128, ATTENTION_THREADS = 128 };
struct Strided {
    const char * data;
    long long token_bytes, head_bytes, batch_bytes;
};
struct Attention {
    Strided queries;       // float
    Strided keys, values;  // half
    float * output;        // [batch][query][head][size]
    int query_count, key_count;
    float scale;
};

struct Addition {
    const float * left, * right;  // the right is repeated as often as needed
    const float * residual;       // null, or added last
    float * output;
    unsigned count, right_count, with_gelu;
};

enum { NORM_ROWS = 4, MOST_GRID_PAIRS = 64 };

struct LayerNorm {
    const float * input, * weight, * bias;
    float * output;
    unsigned width, rows;
    float epsilon;
};

struct GridRope {
    const float * input;
    const int * places;                  // [row, column][token]
    float * output;                      // [token][head][2 * pairs]
    unsigned head_stride, token_stride;  // the input's
    unsigned pairs, row_pairs, heads;    // the first pairs turn with the row, and the others with the column
    float ratio;                         // of two neighbouring frequencies
};

struct Narrowing {
    Strided input;            // float
    unsigned short * output;  // half: [batch][head][token][size]
    unsigned size, tokens;
};
