/* Codes the differences between two runs of words, and adds them to a run. docs/format.md describes a code. */

#include "core.h"

enum { HEAD_BYTES = 5, MOST_SHIFT = 20, MOST_LENGTH = 31, SAMPLED_CHANGES = 256 };
enum { PREFETCH_BYTES = 2048, ONES_AT_ONCE = 256, MOST_CHANGES = ONES_AT_ONCE / 2 + 32 };

INLINE uint32_t word_at(const uint8_t *words, size_t at, size_t width) {
    uint32_t word = 0;
    memcpy(&word, words + at * width, width);
    return word;
}

INLINE unsigned bit_length(uint64_t value) { return 63 - __builtin_clzll(2 * value + 1); }

INLINE uint64_t low_bits(uint64_t value, unsigned count) { return value & ((1ull << count) - 1); }

/* The difference, wrapped to the width of a word. */
INLINE int64_t change_at(const Pair *pair, size_t at, size_t width) {
    uint32_t change = word_at(pair->new, at, width) - word_at(pair->old, at, width);
    return (int32_t)(change << (32 - 8 * width)) >> (32 - 8 * width);
}

/* Give a bit for each of up to 64 words, which is set where the two differ. */
INLINE uint64_t plain_mask(const uint8_t *old, const uint8_t *new, size_t count, size_t width) {
    uint64_t mask = 0;
    for (size_t at = 0; at < count; at++) mask |= (uint64_t)(word_at(old, at, width) != word_at(new, at, width)) << at;
    return mask;
}

#ifdef AVX2
AVX2 INLINE uint64_t avx2_mask(const uint8_t *old, const uint8_t *new, size_t width) {
    __m256i same[8];
    for (size_t at = 0; at < 2 * width; at++) {
        look_ahead(old + 32 * at, PREFETCH_BYTES);
        look_ahead(new + 32 * at, PREFETCH_BYTES);
        __m256i a = _mm256_loadu_si256((const __m256i *)old + at), b = _mm256_loadu_si256((const __m256i *)new + at);
        same[at] = width == 1   ? _mm256_cmpeq_epi8(a, b)
                   : width == 2 ? _mm256_cmpeq_epi16(a, b)
                                : _mm256_cmpeq_epi32(a, b);
    }
    uint64_t mask = 0;
    for (size_t at = 0; at < (width == 4 ? 8 : 2); at++) {
        if (width == 4) {
            mask |= (uint64_t)_mm256_movemask_ps(_mm256_castsi256_ps(same[at])) << 8 * at;
            continue;
        }
        __m256i bytes = same[at];
        if (width == 2) bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(same[2 * at], same[2 * at + 1]), 0xD8);
        mask |= (uint64_t)(uint32_t)_mm256_movemask_epi8(bytes) << 32 * at;
    }
    return ~mask;
}
#endif

typedef struct {
    uint8_t *at;
    uint64_t waiting;
    unsigned count;
} BitWriter;

INLINE void put(BitWriter *writer, uint64_t bits, unsigned count) {
    writer->waiting |= bits << writer->count;
    writer->count += count;
    memcpy(writer->at, &writer->waiting, 8);
    writer->at += writer->count >> 3;
    writer->waiting >>= writer->count & 56;
    writer->count &= 7;
}

INLINE unsigned order_for(const Pair *pair, const uint64_t *masks, size_t changes, size_t width) {
    size_t sampled = changes < SAMPLED_CHANGES ? changes : SAMPLED_CHANGES, left = sampled, total = 0;
    for (size_t group = 0; left; group++) {
        for (uint64_t mask = masks[group]; mask && left; mask &= mask - 1, left--) {
            total += bit_length(__builtin_llabs(change_at(pair, 64 * group + __builtin_ctzll(mask), width)) - 1);
        }
    }
    return total < sampled ? 0 : total / sampled - 1;
}

INLINE size_t encode_densely(const Pair *pair, uint8_t *code, size_t width) {
    code[0] = 0;
    for (size_t at = 0; at < pair->nbytes / width; at++) {
        uint32_t change = change_at(pair, at, width);
        memcpy(code + 1 + at * width, &change, width);
    }
    return 1 + pair->nbytes;
}

/* The masks of all whole groups of 64 words are in the scratch already. */
INLINE size_t encode(const Pair *pair, uint8_t *code, Scratch *scratch, size_t width) {
    size_t words = pair->nbytes / width, groups = (words + 63) / 64, changes = 0, next = 0;
    size_t tail = words / 64 * 64 * width;
    uint64_t *masks = scratch->masks;
    masks[words / 64] = plain_mask(pair->old + tail, pair->new + tail, words % 64, width);
    for (size_t group = 0; group < groups; group++) changes += __builtin_popcountll(masks[group]);
    if (!changes) return 0;
    unsigned shift = bit_length(((words - changes / 2) / changes) >> 1), order = order_for(pair, masks, changes, width);
    BitWriter runs = {scratch->runs, 0, 0}, fields = {scratch->fields, 0, 0};
    for (size_t group = 0; group < groups; group++) {
        for (uint64_t mask = masks[group]; mask; mask &= mask - 1) {
            size_t at = 64 * group + __builtin_ctzll(mask), gap = at - next, zeros = gap >> shift;
            int64_t change = change_at(pair, at, width);
            uint64_t size = __builtin_llabs(change) - 1 + (1ull << order);
            unsigned length = 63 - __builtin_clzll(size);
            for (; __builtin_expect(zeros > 16, 0); zeros -= 16) put(&runs, 0, 16);
            put(&runs, (1 | 2ull << (length - order)) << zeros, zeros + length - order + 2);
            uint64_t signed_size = low_bits(size, length) << 1 | (change < 0);
            put(&fields, low_bits(gap, shift) | signed_size << shift, shift + 1 + length);
            next = at + 1;
        }
        if ((size_t)(runs.at - scratch->runs + (fields.at - scratch->fields)) > pair->nbytes) break;
    }
    size_t run_bytes = runs.at - scratch->runs + !!runs.count;
    size_t field_bytes = fields.at - scratch->fields + !!fields.count;
    if (HEAD_BYTES + run_bytes + field_bytes > pair->nbytes) return encode_densely(pair, code, width);
    code[0] = shift + 1, code[1] = order;
    memcpy(code + 2, &run_bytes, 3);
    memcpy(code + HEAD_BYTES, scratch->runs, run_bytes);
    memcpy(code + HEAD_BYTES + run_bytes, scratch->fields, field_bytes);
    return HEAD_BYTES + run_bytes + field_bytes;
}

/* Give the bits from here to the end of the eighth byte, with zeros after the end. */
INLINE uint64_t peek(const uint8_t *bits, size_t nbytes, size_t at) {
    uint64_t word = 0;
    if (__builtin_expect(at / 8 + 8 <= nbytes, 1)) {
        memcpy(&word, bits + at / 8, 8);
    } else {
        for (size_t byte = at / 8; byte < nbytes; byte++) word |= (uint64_t)bits[byte] << 8 * (byte - at / 8);
    }
    return word >> at % 8;
}

INLINE void add_at(uint8_t *words, size_t at, uint32_t change, size_t width) {
    uint32_t sum = word_at(words, at, width) + change;
    memcpy(words + at * width, &sum, width);
}

/* A sparse code as it is read, some changes at a time. Each pass over them is short, and the third is vectorised. */
typedef struct {
    const uint8_t *runs, *fields;
    size_t run_bytes, field_bytes, run_at, field_at, count;
    uint32_t shift, order;
    uint32_t ones[1 + ONES_AT_ONCE + 64 + 8]; /* where bits of the runs are set: the last one used, and `count` more */
    uint32_t gaps[MOST_CHANGES], changes[MOST_CHANGES];
} Decoder;

INLINE void find_ones(Decoder *decoder) {
    size_t at = decoder->run_at, count = decoder->count;
    for (; at < 8 * decoder->run_bytes && count < ONES_AT_ONCE; at += 64) {
        uint64_t window = peek(decoder->runs, decoder->run_bytes, at);
        uint32_t *out = decoder->ones + 1 + count;
        count += __builtin_popcountll(window);
        for (; window; out += 8) { /* eight at a time, needed or not, to spare the branches */
            for (size_t next = 0; next < 8; next++, window &= window - 1) {
                out[next] = at + __builtin_ctzll(window | 1ull << 63);
            }
        }
    }
    decoder->run_at = at, decoder->count = count;
}

/* Leave the low bits of each gap, with the sign above them, in `gaps`, and the bits that follow in `changes`. */
INLINE void load_fields(Decoder *decoder, size_t count) {
    size_t at = decoder->field_at, field_bytes = decoder->field_bytes, skipped = decoder->shift + 1;
    size_t fixed = decoder->shift + decoder->order;
    for (size_t change = 0; change < count; change++) {
        uint64_t field = peek(decoder->fields, field_bytes, at);
        decoder->gaps[change] = field, decoder->changes[change] = field >> skipped;
        at += fixed + (decoder->ones[2 * change + 2] - decoder->ones[2 * change + 1]);
    }
    decoder->field_at = at;
}

INLINE bool finish_fields(Decoder *decoder, size_t count) {
    uint32_t shift = decoder->shift, order = decoder->order, all_zeros = 0, all_lengths = 0;
    for (size_t change = 0; change < count; change++) {
        const uint32_t *ones = decoder->ones + 2 * change;
        uint32_t zeros = ones[1] - ones[0] - 1, length = ones[2] - ones[1] - 1 + order, top = 1u << (length & 31);
        uint32_t sign = decoder->gaps[change] >> shift & 1;
        uint32_t size = ((decoder->changes[change] & (top - 1)) | top) + 1 - (1u << order);
        decoder->changes[change] = (size ^ -sign) + sign;
        decoder->gaps[change] = zeros << shift | (decoder->gaps[change] & ((1u << shift) - 1));
        all_zeros |= zeros, all_lengths |= length;
    }
    return all_lengths <= MOST_LENGTH && !(all_zeros >> (MOST_SHIFT - shift)); /* or a gap is longer than any run */
}

INLINE bool add(uint8_t *words, size_t nbytes, const uint8_t *code, size_t code_bytes, size_t width) {
    if (code[0] == 0) {
        if (code_bytes != 1 + nbytes) return false;
        for (size_t at = 0; at < nbytes / width; at++) add_at(words, at, word_at(code + 1, at, width), width);
        return true;
    }
    if (code_bytes < HEAD_BYTES) return false;
    Decoder decoder;
    decoder.shift = code[0] - 1, decoder.order = code[1], decoder.run_bytes = word_at(code + 2, 0, 3);
    if (decoder.shift > MOST_SHIFT || decoder.order > MOST_LENGTH) return false;
    if (decoder.run_bytes > code_bytes - HEAD_BYTES) return false;
    decoder.runs = code + HEAD_BYTES, decoder.fields = decoder.runs + decoder.run_bytes;
    decoder.field_bytes = code_bytes - HEAD_BYTES - decoder.run_bytes;
    decoder.run_at = decoder.field_at = decoder.count = 0, decoder.ones[0] = -1;
    for (size_t next = 0; decoder.run_at < 8 * decoder.run_bytes;) {
        find_ones(&decoder);
        size_t count = decoder.count / 2;
        load_fields(&decoder, count);
        if (!finish_fields(&decoder, count)) return false;
        for (size_t change = 0; change < count; change++, next++) {
            next += decoder.gaps[change];
            if (next >= nbytes / width) return false;
            add_at(words, next, decoder.changes[change], width);
        }
        memmove(decoder.ones, decoder.ones + 2 * count, 2 * sizeof *decoder.ones);
        decoder.count %= 2;
    }
    return !decoder.count && (decoder.field_at + 7) / 8 == decoder.field_bytes;
}

/* With the width a constant, each function above is compiled three times. */
#define BY_WIDTH(width, call, ...) \
    (width == 1 ? call(__VA_ARGS__, 1) : width == 2 ? call(__VA_ARGS__, 2) : call(__VA_ARGS__, 4))

INLINE size_t plain_find(const Pair *pair, uint8_t *code, Scratch *scratch, size_t width) {
    for (size_t at = 0; at + 64 * width <= pair->nbytes; at += 64 * width) {
        scratch->masks[at / 64 / width] = plain_mask(pair->old + at, pair->new + at, 64, width);
    }
    return encode(pair, code, scratch, width);
}

#ifdef AVX2
AVX2 INLINE size_t avx2_find(const Pair *pair, uint8_t *code, Scratch *scratch, size_t width) {
    for (size_t at = 0; at + 64 * width <= pair->nbytes; at += 64 * width) {
        scratch->masks[at / 64 / width] = avx2_mask(pair->old + at, pair->new + at, width);
    }
    return encode(pair, code, scratch, width);
}

AVX2 static size_t find_with_avx2(const Pair *pair, uint8_t *code, Scratch *scratch) {
    return BY_WIDTH(pair->width, avx2_find, pair, code, scratch);
}

AVX2 static bool add_with_avx2(const Patch *patch, const uint8_t *code) {
    return BY_WIDTH(patch->width, add, patch->words, patch->nbytes, code, patch->code_bytes);
}
#endif

size_t find_differences(const Pair *given, uint8_t *code, Scratch *scratch) {
    Pair pair = *given;
#ifdef AVX2
    if (use_avx2) return find_with_avx2(&pair, code, scratch);
#endif
    return BY_WIDTH(pair.width, plain_find, &pair, code, scratch);
}

bool add_differences(const Patch *patch, const uint8_t *code) {
    if (!patch->code_bytes) return true;
#ifdef AVX2
    if (use_avx2) return add_with_avx2(patch, code);
#endif
    return BY_WIDTH(patch->width, add, patch->words, patch->nbytes, code, patch->code_bytes);
}
