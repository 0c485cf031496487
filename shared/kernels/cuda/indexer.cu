// The indexer of sparse attention: it stores the keys of finished pools, scores all pools for each token, and picks the best.

// A warp has one head, of which each thread has four numbers, a warp apart.
struct IndexHead {
    float x[4];

    __device__ static IndexHead at(const float * from) {
        from += threadIdx.x % WARP;
        return {{from[0], from[WARP], from[2 * WARP], from[3 * WARP]}};
    }

    // Normed, rotated, and in halves.
    __device__ void prepare(const Indexer & a, unsigned short * to, const float * norm, const int * place, int rows) {
        static_assert(INDEX_ROTATED == 2 * WARP, "a thread has one rotated pair");
        const int lane = threadIdx.x % WARP;
        const float factor = rsqrtf(lane_sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]) / INDEX_SIZE + a.epsilon);
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] *= factor * norm[i * WARP + lane];
        const float angle = rope_angle(a, place, rows, lane), magnitude = a.rope_scaling[ROPE_MAGNITUDE];
        const float sine = magnitude * __sinf(angle), cosine = magnitude * __cosf(angle), low = x[0], high = x[1];
        x[0] = low * cosine - high * sine, x[1] = low * sine + high * cosine;
#pragma unroll
        for (int i = 0; i < 4; i++) to[i * WARP + lane] = pack_halves(x[i], 0);
    }
};

// Block y is the sequence. Its warps have the pools that the pass touches, and then any queries.
KERNEL(4 * WARP) index_store(const Indexer a) {
    const int sequence = blockIdx.y, job = blockIdx.x * 4 + threadIdx.x / WARP;
    wait_for_inputs();
    if (job >= a.pools) {
        const int query = job - a.pools, head = sequence * a.tokens * INDEX_HEADS + query;
        if (!a.queries || query >= a.tokens * INDEX_HEADS) return;
        const int * place = a.positions + head / INDEX_HEADS;
        IndexHead::at(a.queries + head * INDEX_SIZE).prepare(a, a.prepared + head * INDEX_SIZE, a.query_norm, place, a.sequences * a.tokens);
        return;
    }

    // The new windows may overwrite the old one, so only the first pool's warp has to do with either.
    IndexHead window[POOL - 1] = {};
    const auto key = [&](int token) {
        return token >= 0 ? IndexHead::at(a.keys + (sequence * a.tokens + token) * INDEX_SIZE) : token == -1 ? window[2] : token == -2 ? window[1] : window[0];
    };
    if (job == 0) {
#pragma unroll
        for (int i = 0; i < POOL - 1; i++) window[i] = IndexHead::at(a.window.rows + a.window.from[sequence] * a.window.stride + i * INDEX_SIZE);
        for (int back = 0; back < a.window.snapshot_count; back++) {
            float * to = a.window.rows + a.window.to[back * a.sequences + sequence] * a.window.stride + threadIdx.x;
#pragma unroll
            for (int i = 0; i < POOL - 1; i++) {
                const IndexHead kept = key(a.tokens - back - (POOL - 1) + i);
#pragma unroll
                for (int j = 0; j < 4; j++) to[i * INDEX_SIZE + j * WARP] = kept.x[j];
            }
        }
    }
    const int * table = a.pages + sequence * a.table_stride;
    const int pool = table[0] / POOL + job, first = pool * POOL - table[0];
    if (first + POOL > a.tokens) return;
    IndexHead mean = {};
#pragma unroll
    for (int i = 0; i < POOL; i++) {
        const IndexHead member = key(first + i);
#pragma unroll
        for (int j = 0; j < 4; j++) mean.x[j] += member.x[j] / POOL;
    }
    unsigned short * to = a.pooled + table[1 + pool / PAGE_POOLS] * a.page_stride + pool % PAGE_POOLS * INDEX_SIZE;
    mean.prepare(a, to, a.key_norm, a.pool_positions + sequence * a.pools + job, a.sequences * a.pools);
}

// A pool's score is the sum of its key's products with a token's heads, where those are positive. A warp has eight tokens
// and a share of the pages, whose 16 keys are the tensor cores' left operand. The order within a head is free, so each
// thread takes whole runs of 16 bytes, of keys and queries alike. A pool that is not finished before a token scores zero.
KERNEL(4 * WARP) index_scores(const Indexer a) {
    constexpr int RUNS = INDEX_SIZE / 8;
    const int sequence = blockIdx.y, row = threadIdx.x % WARP / 4, column = threadIdx.x % 4;
    const int octets = (a.tile_tokens + 7) / 8, worker = blockIdx.x * 4 + threadIdx.x / WARP;
    const int shares = gridDim.x * 4 / octets, share = worker / octets, first = worker % octets * 8;
    wait_for_inputs();
    const int * table = a.pages + sequence * a.table_stride;
    const int start = table[0] + a.first_token, pools = (start + min(first + 8, a.tile_tokens)) / POOL;
    if (share >= shares || pools <= a.wanted || share * PAGE_POOLS >= pools) return;

    const int own_row = sequence * a.tokens + a.first_token + min(first + row, a.tile_tokens - 1);
    uint4 queries[INDEX_HEADS * RUNS / 4];
#pragma unroll
    for (int i = 0; i < INDEX_HEADS * RUNS / 4; i++) queries[i] = reinterpret_cast<const uint4 *>(a.prepared)[own_row * INDEX_HEADS * RUNS + 4 * i + column];

    for (int page = share; page * PAGE_POOLS < pools; page += shares) {
        const uint4 * keys = reinterpret_cast<const uint4 *>(a.pooled + table[1 + page] * a.page_stride) + 2 * row * RUNS + column;
        float products[INDEX_HEADS][4] = {};
#pragma unroll
        for (int i = 0; i < RUNS / 4; i++) {
            const uint4 even = keys[4 * i], odd = keys[RUNS + 4 * i];
#pragma unroll
            for (int head = 0; head < INDEX_HEADS; head++) {
                const uint4 query = queries[head * RUNS / 4 + i];
                multiply_add(products[head], make_uint4(even.x, odd.x, even.y, odd.y), query.x, query.y);
                multiply_add(products[head], make_uint4(even.z, odd.z, even.w, odd.w), query.z, query.w);
            }
        }
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int token = first + 2 * column + side, seen = (start + token + 1) / POOL - page * PAGE_POOLS - 2 * row;
            float even = 0, odd = 0;
#pragma unroll
            for (auto & four : products) even += fmaxf(four[side], 0), odd += fmaxf(four[2 + side], 0);
            even = seen > 0 ? even : 0, odd = seen > 1 ? odd : 0;
            float highest = fmaxf(even, odd);
#pragma unroll
            for (int step = 4; step < WARP; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, step));
            if (token >= a.tile_tokens) continue;
            const size_t at = size_t(sequence * a.tile_tokens + token) * a.reach + page;
            reinterpret_cast<float2 *>(a.scores)[at * (PAGE_POOLS / 2) + row] = make_float2(even, odd);
            if (row == 0) a.maxima[at] = highest;
        }
    }
}

// Sums over a block. Two sets of places take turns, so one barrier serves each sum.
struct Counter {
    int (*by_warp)[PICK_THREADS / WARP];
    int turn;

    // The sum over the warps before `end`, of which the last thread of each gives its warp's.
    __device__ int of_warps(int own, int end, int * all = nullptr) {
        const int lane = threadIdx.x % WARP;
        turn ^= 1;
        if (lane == WARP - 1) by_warp[turn][threadIdx.x / WARP] = own;
        __syncthreads();
        const int other = lane < PICK_THREADS / WARP ? by_warp[turn][lane] : 0;
        if (all) *all = __reduce_add_sync(~0u, other);
        return __reduce_add_sync(~0u, lane < end ? other : 0);
    }

    __device__ int total(int own) { return of_warps(__reduce_add_sync(~0u, own), WARP); }

    // The sum over the threads before this one.
    __device__ int before(int own, int * all = nullptr) {
        int through = own;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2) {
            const int other = __shfl_up_sync(~0u, through, step);
            if (threadIdx.x % WARP >= step) through += other;
        }
        return of_warps(through, threadIdx.x / WARP, all) + through - own;
    }
};

// A thread's share of some scores, which follows that of the thread before it. The first HELD stay in registers.
template <int HELD>
struct OwnScores {
    const unsigned * scores;
    int first, count;
    unsigned held[HELD];

    __device__ OwnScores(const float * own, int first, int count) : scores(reinterpret_cast<const unsigned *>(own)), first(first), count(count) {
#pragma unroll
        for (int i = 0; i < HELD; i++) held[i] = i < count ? scores[i] : 0;
    }

    // How many are at least `least`, which is not zero.
    __device__ int reaching(unsigned least) const {
        int found = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) found += held[i] >= least;
        for (int i = HELD; i < count; i++) found += scores[i] >= least;
        return found;
    }

    // Writes the places of the block's `wanted` greatest, in order; of equal ones the first. Scores are not negative, so
    // their bits order them, and the least that is chosen is found bit by bit.
    __device__ void choose(int wanted, int * chosen, Counter & counter) const {
        unsigned least = 0;
        for (unsigned bit = 1 << 30; bit; bit >>= 1) {
            const int all = counter.total(reaching(least | bit));
            if (all >= wanted) least |= bit;
            if (all == wanted) break;
        }
        int above = reaching(least + 1), equal = (least ? reaching(least) : count) - above, all_above;
        above = counter.before(above, &all_above), equal = counter.before(equal);
        const int ties = wanted - all_above;
        const auto take = [&](int i, unsigned score) {
            if (i < count && (score > least || (score == least && equal < ties))) chosen[above + min(equal, ties)] = first + i;
            above += score > least, equal += score == least;
        };
#pragma unroll
        for (int i = 0; i < HELD; i++) take(i, held[i]);
        for (int i = HELD; i < count; i++) take(i, scores[i]);
    }
};

// A block has one token. The best pools lie in as many of the pages with the best maxima, so only those are searched.
KERNEL(PICK_THREADS, 2) index_pick(const Indexer a) {
    static_assert(int(MOST_PICKS) <= int(PICK_THREADS), "a thread has one page, and then one pick");
    __shared__ int pages[PICK_THREADS], chosen[PICK_THREADS], by_warp[2][PICK_THREADS / WARP];
    Counter counter = {by_warp, 0};
    const int sequence = blockIdx.y, token = a.first_token + blockIdx.x, own = threadIdx.x;
    // If there are too few, all are taken, and no score is read.
    pages[own] = chosen[own] = own;
    wait_for_inputs();
    const int * frames = a.frames + sequence * a.table_stride;
    const int cells = frames[0] + token + 1, pools = cells / POOL, page_count = (pools + PAGE_POOLS - 1) / PAGE_POOLS;
    const size_t at = size_t(sequence * a.tile_tokens + blockIdx.x) * a.reach;
    if (page_count > a.wanted) {
        const int run = (page_count + PICK_THREADS - 1) / PICK_THREADS, first = min(own * run, page_count), count = min(run, page_count - first);
        if (run <= 8) OwnScores<8>(a.maxima + at + first, first, count).choose(a.wanted, pages, counter);
        else OwnScores<32>(a.maxima + at + first, first, count).choose(a.wanted, pages, counter);
    }
    __syncthreads();
    if (pools > a.wanted) {
        // The pools past the token's last come last and score zero, so they lose every tie.
        const int count = own < min(page_count, a.wanted) ? PAGE_POOLS : 0;
        OwnScores<PAGE_POOLS>(a.scores + (at + pages[own]) * PAGE_POOLS, own * PAGE_POOLS, count).choose(a.wanted, chosen, counter);
    }
    __syncthreads();

    int * picks = a.picks + (sequence * a.tokens + token) * (2 + a.wanted);
    const int count = min(pools, a.wanted);
    const auto placed = [&](int page, int pool) { return frames[1 + page] * PAGE_POOLS + pool % PAGE_POOLS; };
    if (threadIdx.x < count) picks[1 + threadIdx.x] = placed(pages[chosen[threadIdx.x] / PAGE_POOLS], chosen[threadIdx.x]);
    if (threadIdx.x > 0) return;
    picks[0] = count * POOL + cells % POOL - 1;
    if (cells % POOL) picks[1 + count] = placed(pools / PAGE_POOLS, pools);
}
