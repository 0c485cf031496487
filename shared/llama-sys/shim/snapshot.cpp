#include "snapshot.h"

#include <cstring>
#include <stdexcept>
#include <vector>

#include "error.hpp"
#include "llama-io.h"
#include "llama-memory.h"

namespace {

// Copying a gap of this size takes about as long as starting another copy.
constexpr size_t WIDEST_GAP = 64 << 10, LONGEST_SPAN = 4 << 20;

// Bytes of a tensor, and where they lie in the snapshot.
struct Piece {
    ggml_tensor * tensor;
    size_t offset, size, place;
    size_t end() const { return offset + size; }
};

// Hands out the snapshot's bytes in order.
struct Layout {
    size_t size, used = 0;
    std::vector<Piece> pieces = {};

    size_t take(size_t count) {
        if (count > size - used) throw std::runtime_error("the snapshot is too short");
        return (used += count) - count;
    }

    // Calls `alone` for each piece with no neighbour. Neighbours are fetched as one span, of which `within` gets each piece.
    template <typename Alone, typename Within>
    void transfer(bool writes, Alone alone, Within within) const {
        std::vector<uint8_t> span;
        for (auto first = pieces.begin(), last = first; first != pieces.end(); first = ++last) {
            const auto joins = [&](const Piece & next) {
                return next.tensor == first->tensor && next.offset >= last->end() && next.offset - last->end() <= WIDEST_GAP &&
                       next.end() - first->offset <= LONGEST_SPAN;
            };
            while (last + 1 != pieces.end() && joins(last[1])) last++;
            if (first == last) {
                alone(*first);
                continue;
            }
            span.resize(last->end() - first->offset);
            ggml_backend_tensor_get(first->tensor, span.data(), first->offset, span.size());
            for (auto piece = first; piece <= last; piece++) within(*piece, span.data() + (piece->offset - first->offset));
            if (writes) ggml_backend_tensor_set(first->tensor, span.data(), first->offset, span.size());
        }
    }
};

struct Writer : llama_io_write_i, Layout {
    uint8_t * to;
    Writer(uint8_t * to, size_t size) : Layout{size}, to(to) {}
    void write(const void * from, size_t count) override { memcpy(to + take(count), from, count); }
    void write_tensor(ggml_tensor * tensor, size_t offset, size_t count) override { pieces.push_back({tensor, offset, count, take(count)}); }
    size_t n_bytes() override { return used; }
};

struct Reader : llama_io_read_i, Layout {
    const uint8_t * from;
    Reader(const uint8_t * from, size_t size) : Layout{size}, from(from) {}
    void read(void * to, size_t count) override { memcpy(to, from + take(count), count); }
    void read_tensor(ggml_tensor * tensor, size_t offset, size_t count) override { pieces.push_back({tensor, offset, count, take(count)}); }
    size_t n_bytes() override { return used; }
};

}  // namespace

bool sublet_snapshot_take(llama_context * context, llama_seq_id sequence, llama_state_seq_flags flags, uint8_t * to, size_t size) {
    return sublet::guard(false, [&] {
        Writer writer(to, size);
        if (const llama_memory_i * memory = llama_get_memory(context)) memory->state_write(writer, sequence, flags);
        writer.transfer(
            false, [&](const Piece & piece) { ggml_backend_tensor_get(piece.tensor, to + piece.place, piece.offset, piece.size); },
            [&](const Piece & piece, const uint8_t * fetched) { memcpy(to + piece.place, fetched, piece.size); });
        return true;
    });
}

bool sublet_snapshot_restore(llama_context * context, llama_seq_id sequence, llama_state_seq_flags flags, const uint8_t * from, size_t size) {
    return sublet::guard(false, [&] {
        Reader reader(from, size);
        if (llama_memory_i * memory = llama_get_memory(context)) memory->state_read(reader, sequence, flags);
        reader.transfer(
            true, [&](const Piece & piece) { ggml_backend_tensor_set(piece.tensor, from + piece.place, piece.offset, piece.size); },
            [&](const Piece & piece, uint8_t * fetched) { memcpy(fetched, from + piece.place, piece.size); });
        return true;
    });
}
