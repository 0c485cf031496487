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

// Gate and up matrices in two formats take a launch each, in which the halves of that matrix stand for both.
enum { BOTH, GATE_ALONE, UP_ALONE };

// The tensor cores take inputs in halves, divided by SHRINK so that no activation overflows. 32 quarters of blocks span a
// stripe of columns, and eight tokens are an *octet*.
enum { SHRINK = 16, STRIPE = 2048 };

// Makes a matmul's input. Eight halves are a *chunk*; `chunk_place` says where each lies. Zeros fill the last stripe.
enum { ROUNDING_THREADS = STRIPE / 8 };
struct Rounding {
    const float * input;    // [tokens][width]
    const float * gate;     // as the input, which its SiLU multiplies; may be null
    const float * norm;     // [width]: the weights of an RMS norm; may be null
    Matrix weigher;         // one row. If it has data, the sigmoid of its product with `weighed` is a factor.
    const float * weighed;  // [tokens][weighed_width]
    float * floats;         // [tokens][width]; may be null
    unsigned short * halves;
    int width, weighed_width;
    float epsilon;
};

// Up to four matrices in one format with one input. A *tile* is MATMUL_ROWS rows, and a stage holds one stripe of it.
enum { MATMUL_ROWS = 16, MATMUL_THREADS = 256, MATMUL_STAGES = 2, MATMUL_BLOCKS = 3, MOST_OCTETS = 4 };
struct Matmul {
    const char * weights[4];
    int tile_ends[4];  // the tiles of all matrices up to each
    const unsigned short * input;
    const float * addends[2];  // as the output; may be null
    float * output;            // [tokens][rows] of one matrix after another
    int width, tokens;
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

// A *pick* is an index into `chosen`. A *group* has up to GROUP_PICKS of one expert.
enum { GROUP_PICKS = 64, GROUPING_THREADS = 1024, GROUP_WARP_ROWS = 16, GROUP_WARPS = 4 };
struct Group {
    int expert, first, count;
};
struct Grouping {
    const int * chosen;
    const float * input;      // [tokens][width]
    Group * groups;           // those that are not needed get a count of zero
    int * picks;              // group after group
    unsigned short * halves;  // of the input
    int pick_count, group_count, input_count;
};

// Either half of the experts, for a prompt.
struct Grouped {
    const char * weights[2];  // of the first expert: its gate and its up matrix, or the two halves of its down matrix
    long long expert_bytes;
    const Group * groups;
    const int * picks;
    const unsigned short * input;  // first half [tokens][width], second [picks][width]
    unsigned short * output;       // first half [picks][rows], second [picks][2 * rows]
    int width, rows, used, which;
    Codebook codebook;
};

struct ExpertSum {
    const unsigned short * input;  // [tokens][used][width]
    const float * shares;          // [tokens][used]
    float * output;                // [tokens][width]
    int width, used;
};

// A block of a routed product holds a tile of weights: the same few rows of each matrix that it needs.
enum { ROUTED_THREADS = 256, TILE_BYTES = 36864, MOST_TILE_ROWS = 16, MOST_COLUMNS = 8192 };

// Either half of the experts that a router has chosen.
struct Routed {
    Matrix weights;       // of the first expert
    const char * gates;   // first half only; laid out as the weights
    long long expert_bytes;
    const int * chosen;   // [tokens][used]
    const float * shares; // second half only: [tokens][used]
    const float * input;  // first half [tokens][width], second [tokens][used][width]
    float * output;       // first half [tokens][used][rows], second [tokens][rows]
    int width, rows, tile_rows, used, which;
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

struct GatedNorm {
    const float * input, * gate;  // [rows][HEAD]
    const float * weights;        // [HEAD]
    float * output;
    int rows, is_sigmoid;         // if not, the gate is SiLU
    float epsilon;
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
