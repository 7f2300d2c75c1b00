/* Copies and casts a batch of runs, and hashes their source on the way. */

#include "core.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

/* One sequential read does not keep the memory busy. So a few streams, far apart, take short turns. */
enum {
    STREAMS = 4,
    CHUNK_BYTES = ROUND_BYTES,
    TURN_BYTES = 256,
    LEAST_STREAM_BYTES = 16 * CHUNK_BYTES,
    LEAST_UNCACHED_BYTES = 4 * LINE_BYTES,
    SMALL_PAGE_BYTES = 4096,
    LEAST_FAULTED_BYTES = 32 * SMALL_PAGE_BYTES,
};

static inline size_t smaller(size_t first, size_t second) { return first < second ? first : second; }

static inline bool overlap(const uint8_t *first, const uint8_t *second, size_t nbytes) {
    return (uintptr_t)first - (uintptr_t)second + nbytes < 2 * nbytes;
}

#ifdef AVX2
/* An ordinary store first reads the line that it overwrites. A streaming one does not, which saves a third. */
AVX2 static void stream(uint8_t *out, const uint8_t *source, size_t nbytes) {
    size_t at = -(uintptr_t)out % LINE_BYTES;
    if (at) memcpy(out, source, at);
    for (; at + LINE_BYTES <= nbytes; at += LINE_BYTES) {
        look_ahead(source + at, TURN_BYTES);
        __m256i front = _mm256_loadu_si256((const void *)(source + at));
        __m256i back = _mm256_loadu_si256((const void *)(source + at + 32));
        _mm256_stream_si256((void *)(out + at), front);
        _mm256_stream_si256((void *)(out + at + 32), back);
    }
    if (at < nbytes) memcpy(out + at, source + at, nbytes - at);
}
#endif

static inline void put(uint8_t *out, const uint8_t *source, size_t nbytes, bool streaming) {
#ifdef AVX2
    if (streaming && use_avx2 && nbytes >= LEAST_UNCACHED_BYTES && !overlap(out, source, nbytes)) {
        stream(out, source, nbytes);
        return;
    }
#endif
    if (nbytes == CHUNK_BYTES) { /* the stream's next turn will overwrite these lines, which must first be read */
        for (size_t at = 0; at < CHUNK_BYTES; at += LINE_BYTES) look_ahead(out + at, CHUNK_BYTES);
    }
    memmove(out, source, nbytes);
}

/* Carry out `nbytes` of a move, of which `done_bytes` lie before `source`. */
static void carry_out(const Move *move, size_t done_bytes, const uint8_t *source, size_t nbytes, bool streaming) {
    if (move->to == PROBE) {
        look_at((Probe *)move->destination, source, nbytes);
        return;
    }
    uint8_t *out = (uint8_t *)move->destination;
    if (move->from == RAW) {
        put(out + done_bytes, source, nbytes, streaming);
        return;
    }
    _Alignas(LINE_BYTES) uint8_t result[4 * MOST_CAST_AT_ONCE];
    size_t from_bytes = element_bytes(move->from), to_bytes = element_bytes(move->to);
    out += done_bytes / from_bytes * to_bytes;
    for (size_t left = nbytes / from_bytes, count; left; left -= count) {
        count = smaller(left, MOST_CAST_AT_ONCE);
        cast(streaming ? result : out, move->to, source, move->from, count);
        if (streaming) put(out, result, count * to_bytes, true);
        out += count * to_bytes;
        source += count * from_bytes;
    }
}

/* Carry out what the moves from `first` on want of a chunk, and return the first that wants more. */
static const Move *hand_out(const Batch *batch, const Move *first, const uint8_t *chunk, size_t start, size_t stop) {
    const Move *end = batch->moves + batch->count;
    for (const Move *move = first; move < end && move->source < stop; move++) {
        size_t move_stop = move->source + move->nbytes;
        size_t low = move->source > start ? move->source : start;
        size_t high = smaller(move_stop, stop);
        if (low < high) carry_out(move, low - move->source, chunk + (low - start), high - low, batch->streaming);
        if (move == first && move_stop <= stop) first++;
    }
    return first;
}

/* Where the work on one block of the data stands. */
typedef struct {
    size_t number, start, at, stop;
    const Move *next;
    Hash hash;
} Block;

/* Find a block's next bytes. If it lies in planes, join them in `spare`. */
static inline const uint8_t *next_bytes(const Batch *batch, const Block *block, size_t nbytes, uint8_t *spare) {
    if (!batch->planes) return batch->data + block->at;
    const Planes *planes = batch->planes + block->number;
    size_t width = planes->width, shift = __builtin_ctzll(width);
    uint8_t *starts[8];
    for (size_t byte = 0; byte < width; byte++) {
        starts[byte] = (uint8_t *)planes->addresses[byte] + ((block->at - block->start) >> shift);
    }
    transpose_planes(spare, starts, width, nbytes >> shift, true);
    return spare;
}

/* The data passes through the stack, so the bytes that are handed out are the bytes that were hashed. */
static void take_chunk(const Batch *batch, Block *block) {
    _Alignas(LINE_BYTES) uint8_t chunk[CHUNK_BYTES], spare[CHUNK_BYTES];
    hash_and_copy(&block->hash, chunk, next_bytes(batch, block, CHUNK_BYTES, spare), CHUNK_BYTES / ROUND_BYTES);
    block->next = hand_out(batch, block->next, chunk, block->at, block->at + CHUNK_BYTES);
    block->at += CHUNK_BYTES;
}

/* The hash ends on a block's last 64 bytes, which may reach back into the round before the last. */
enum { MOST_TAIL_BYTES = CHUNK_BYTES + ROUND_BYTES };

static void take_tail(const Batch *batch, Block *block) {
    _Alignas(LINE_BYTES) uint8_t tail[MOST_TAIL_BYTES], spare[MOST_TAIL_BYTES];
    const uint8_t *source = next_bytes(batch, block, block->stop - block->at, spare);
    size_t rounds = (block->stop - block->at - 1) / ROUND_BYTES;
    size_t last_bytes = block->stop - block->at - rounds * ROUND_BYTES;
    uint8_t *last = tail + rounds * ROUND_BYTES;
    hash_and_copy(&block->hash, tail, source, rounds);
    memcpy(last, source + rounds * ROUND_BYTES, last_bytes);
    uint64_t digest = hash_end(&block->hash, last, last_bytes, block->stop - block->start);
    batch->digests[block->number] = digest;
    hand_out(batch, block->next, tail, block->at, block->stop);
    block->at = block->stop;
}

/* Where only a probe wants a block's next bytes, they are looked at as they are hashed. False: they are not such. */
static bool take_probed(const Batch *batch, Block *block) {
#ifdef AVX2
    const Move *move = block->next, *end = batch->moves + batch->count;
    if (!use_avx2 || batch->planes || batch->streaming) return false; /* main memory is quicker in short turns */
    if (move == end || move->to != PROBE || move->source > block->at) return false;
    Probe *probe = (Probe *)move->destination;
    size_t stop = smaller(move->source + move->nbytes, block->stop - ROUND_BYTES); /* the tail needs a whole round */
    if (move + 1 < end) stop = smaller(stop, move[1].source);
    if (stop < block->at + ROUND_BYTES || !has_exponents(probe)) return false;
    size_t rounds = (stop - block->at) / ROUND_BYTES;
    if (!hash_and_look(&block->hash, batch->data + block->at, rounds, probe->exponents)) note_find(probe);
    block->at += rounds * ROUND_BYTES;
    return true;
#else
    (void)batch, (void)block;
    return false;
#endif
}

static void hash_and_scatter(const Batch *batch) {
    const Move *next = batch->moves, *end = batch->moves + batch->count;
    for (size_t start = 0; start < batch->data_bytes;) {
        Block blocks[STREAMS];
        size_t count = 0;
        for (; count < STREAMS && start < batch->data_bytes; count++) {
            size_t stop = start + smaller(batch->block_bytes, batch->data_bytes - start);
            while (next < end && next->source + next->nbytes <= start) next++;
            blocks[count] = (Block){start / batch->block_bytes, start, start, stop, next, hash_begin()};
            start = stop;
        }
        for (size_t left = count; left;) {
            for (Block *block = blocks; block < blocks + count; block++) {
                if (block->stop - block->at > MOST_TAIL_BYTES) {
                    if (!take_probed(batch, block)) take_chunk(batch, block);
                } else if (block->at < block->stop) {
                    take_tail(batch, block);
                    left--;
                }
            }
        }
    }
}

static void carry_out_whole(const Move *move, const uint8_t *source, bool streaming) {
    size_t stream_bytes = move->nbytes / STREAMS / CHUNK_BYTES * CHUNK_BYTES;
    if (!streaming || stream_bytes < LEAST_STREAM_BYTES || overlap((uint8_t *)move->destination, source, move->nbytes)) {
        stream_bytes = 0;
    }
    for (size_t turn = 0; turn < stream_bytes; turn += TURN_BYTES) {
        for (size_t at = turn; at < STREAMS * stream_bytes; at += stream_bytes) {
            carry_out(move, at, source + at, TURN_BYTES, streaming);
        }
    }
    size_t done_bytes = STREAMS * stream_bytes;
    carry_out(move, done_bytes, source + done_bytes, move->nbytes - done_bytes, streaming);
}

/* Untouched memory costs a fault for each page. One call for them all costs half as much, and may fail without harm. */
static void fault_in(const Move *move) {
#ifdef MADV_POPULATE_WRITE
    if (move->to != RAW || move->nbytes < LEAST_FAULTED_BYTES) return;
    uintptr_t start = (move->destination + SMALL_PAGE_BYTES - 1) / SMALL_PAGE_BYTES * SMALL_PAGE_BYTES;
    size_t nbytes = (move->destination + move->nbytes - start) / SMALL_PAGE_BYTES * SMALL_PAGE_BYTES;
    unsigned char is_resident = 1;
    mincore((void *)start, 1, &is_resident);
    if (!(is_resident & 1)) madvise((void *)start, nbytes, MADV_POPULATE_WRITE);
#else
    (void)move;
#endif
}

void run_batch(const Batch *batch) {
    for (const Move *move = batch->moves; move < batch->moves + batch->count; move++) fault_in(move);
    if (batch->block_bytes) {
        hash_and_scatter(batch);
    } else {
        for (const Move *move = batch->moves; move < batch->moves + batch->count; move++) {
            carry_out_whole(move, (const uint8_t *)((uintptr_t)batch->data + move->source), batch->streaming);
        }
    }
#ifdef AVX2
    _mm_sfence(); /* until which other threads may not see streamed bytes */
#endif
}
