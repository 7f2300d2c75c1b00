/* Copies and casts a batch of runs, and hashes their source on the way. */

#include "core.h"

#ifndef CHUNK
#define CHUNK 2
#endif
enum {
    CHUNK_BYTES = CHUNK * ROUND_BYTES, /* so small that the processor overlaps one's writes with the next one's reads */
    LEAST_STREAMED_BYTES = 4 * LINE_BYTES,
};

#ifdef AVX2
/* An ordinary store first reads the line that it overwrites. A streaming one does not, which saves a third. */
AVX2 static void stream(uint8_t *out, const uint8_t *source, size_t nbytes) {
    size_t at = -(uintptr_t)out % LINE_BYTES;
    if (at) memcpy(out, source, at);
    for (; at + LINE_BYTES <= nbytes; at += LINE_BYTES) {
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
    bool overlaps = (uintptr_t)out - (uintptr_t)source + nbytes < 2 * nbytes;
    if (streaming && use_avx2 && nbytes >= LEAST_STREAMED_BYTES && !overlaps) {
        stream(out, source, nbytes);
        return;
    }
#endif
    memmove(out, source, nbytes);
}

/* Carry out `nbytes` of a move, of which `done_bytes` lie before `source`. */
static void carry_out(const Move *move, size_t done_bytes, const uint8_t *source, size_t nbytes, bool streaming) {
    uint8_t *out = (uint8_t *)move->destination;
    if (move->from == RAW) {
        put(out + done_bytes, source, nbytes, streaming);
        return;
    }
    _Alignas(LINE_BYTES) uint8_t result[4 * MOST_CAST_AT_ONCE];
    size_t from_bytes = element_bytes(move->from), to_bytes = element_bytes(move->to);
    out += done_bytes / from_bytes * to_bytes;
    for (size_t left = nbytes / from_bytes, count; left; left -= count) {
        count = left < MOST_CAST_AT_ONCE ? left : MOST_CAST_AT_ONCE;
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
        size_t high = move_stop < stop ? move_stop : stop;
        if (low < high) carry_out(move, low - move->source, chunk + (low - start), high - low, batch->streaming);
        if (move == first && move_stop <= stop) first++;
    }
    return first;
}

/* The data passes through a chunk on the stack, so the bytes that are handed out are the bytes that were hashed. */
static void hash_and_scatter(const Batch *batch) {
    _Alignas(LINE_BYTES) uint8_t chunk[CHUNK_BYTES + ROUND_BYTES];
    const Move *next = batch->moves;
    uint64_t *digest = batch->digests;
    for (size_t start = 0; start < batch->data_bytes; start += batch->block_bytes) {
        size_t stop = batch->data_bytes - start < batch->block_bytes ? batch->data_bytes : start + batch->block_bytes;
        size_t at = start;
        Hash hash = hash_begin();
        for (; stop - at > sizeof chunk; at += CHUNK_BYTES) {
            hash_and_copy(&hash, chunk, batch->data + at, CHUNK_BYTES / ROUND_BYTES);
            next = hand_out(batch, next, chunk, at, at + CHUNK_BYTES);
        }
        size_t rounds = (stop - at - 1) / ROUND_BYTES;
        size_t last_bytes = stop - at - rounds * ROUND_BYTES;
        uint8_t *last = chunk + rounds * ROUND_BYTES;
        hash_and_copy(&hash, chunk, batch->data + at, rounds);
        memcpy(last, batch->data + stop - last_bytes, last_bytes);
        *digest++ = hash_end(&hash, last, last_bytes, stop - start);
        next = hand_out(batch, next, chunk, at, stop);
    }
}

void run_batch(const Batch *batch) {
    if (batch->block_bytes) {
        hash_and_scatter(batch);
    } else {
        for (const Move *move = batch->moves; move < batch->moves + batch->count; move++) {
            const uint8_t *source = (const uint8_t *)((uintptr_t)batch->data + move->source);
            carry_out(move, 0, source, move->nbytes, batch->streaming);
        }
    }
#ifdef AVX2
    _mm_sfence(); /* until which other threads may not see streamed bytes */
#endif
}
