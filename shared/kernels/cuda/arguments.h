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

// The first half of a shared expert. Each token's activations are followed by the expert's weight for that token.
enum { EXPERT_TAIL = 4 };
struct ExpertUp {
    Matrix gate, up, weigher;
    const float * input;  // [tokens][width]
    float * output;       // [tokens][rows + EXPERT_TAIL]
    int width, rows, tokens;
};

struct ExpertDown {
    Matrix down;
    const float * input;               // [tokens][width + EXPERT_TAIL]
    const float * routed, * residual;  // [tokens][rows]; the second may be null
    float * output;                    // [tokens][rows]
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

// What a format's codes stand for. formats.cu says how each reads it.
struct Codebook {
    unsigned grid[512];
    unsigned levels[4];  // sixteen bytes
};

// A block of a routed product holds a tile of weights: the same few rows of each matrix that it needs.
enum { ROUTED_THREADS = 256, TILE_BYTES = 36864, MOST_TILE_ROWS = 16, MOST_COLUMNS = 8192 };

// Either half of the experts that a router has chosen.
struct Routed {
    Matrix weights;       // of the first expert
    const char * gates;   // first half only; laid out as the weights
    long long expert_bytes;
    const int * chosen;   // [tokens][chosen_stride], of which the first `used` count
    const float * shares; // second half only: [tokens][used]
    const float * input;  // first half [tokens][width], second [tokens][used][width]
    float * output;       // first half [tokens][used][rows], second [tokens][rows]
    int width, rows, tile_rows, used, chosen_stride;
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
    float * output;
    unsigned count, right_count;
};

struct Narrowing {
    Strided input;            // float
    unsigned short * output;  // half: [batch][head][token][size]
    unsigned size, tokens;
};
