/* Arithmetic on floats: weighted sums for `average`, and what diagnosis measures. The compiler vectorises each loop,
 * once for AVX2 and once for any processor. */

#include "core.h"

#ifdef AVX2
#define BEST(function, ...) (use_avx2 ? vector_##function(__VA_ARGS__) : function(__VA_ARGS__))
#else
#define BEST(function, ...) function(__VA_ARGS__)
#endif

/* Tensors need not be aligned to their elements. */
typedef float __attribute__((aligned(1), may_alias)) Float;
typedef uint64_t __attribute__((aligned(1), may_alias)) Word;

enum { BATCH = MOST_CAST_AT_ONCE, LANES = 8, AHEAD_BYTES = 4096 };

/* View a batch of values as float32, which narrower ones become in `spare`. */
INLINE const Float *widened(const uint8_t *values, Element element, size_t first, size_t count, float *spare) {
    values += first * element_bytes(element);
    if (element == FLOAT32) return (const Float *)values;
    cast((uint8_t *)spare, FLOAT32, values, element, count);
    return spare;
}

INLINE void add_terms(uint8_t *out, Element to, const Term *terms, size_t term_count, size_t total) {
    for (size_t first = 0; first < total; first += BATCH) {
        size_t count = total - first < BATCH ? total - first : BATCH;
        double sums[BATCH];
        float spare[BATCH];
        for (size_t at = 0; at < BATCH; at++) sums[at] = -0.0; /* the only start that keeps a zero's sign */
        for (const Term *term = terms; term < terms + term_count; term++) {
            const Float *restrict values = widened(term->values, term->element, first, count, spare);
            double weight = term->weight;
            for (size_t at = 0; at < count; at++) sums[at] += weight * values[at];
        }
        uint8_t *place = out + first * element_bytes(to);
        Float *restrict rounded = to == FLOAT32 ? (Float *)place : spare;
        for (size_t at = 0; at < count; at++) rounded[at] = sums[at];
        if (to != FLOAT32) cast(place, to, (const uint8_t *)spare, FLOAT32, count);
    }
}

typedef float Lanes __attribute__((vector_size(32)));
typedef uint32_t LaneBits __attribute__((vector_size(32), aligned(1), may_alias));

typedef struct {
    Lanes squares, changes;
} LaneSums;

INLINE void add_lanes(LaneSums *sums, const Lanes *values, const Lanes *earlier) {
    Lanes change = *values - *earlier;
    sums->squares += *values * *values;
    sums->changes += change * change;
}

/* Sum a whole batch in float32. False: its squares may have overflowed, as a diverging run's do, or underflowed. */
INLINE bool add_quickly(Sums *sums, const LaneBits *values, const LaneBits *earlier, Element element) {
    LaneSums even = {{0}, {0}}, odd = {{0}, {0}};
    for (size_t at = 0; at < BATCH / 2 / LANES; at++) {
        size_t next = element == BFLOAT16 ? at : 2 * at;
        look_ahead(values + next, AHEAD_BYTES);
        look_ahead(earlier + next, AHEAD_BYTES);
        Lanes now[2], then[2];
        if (element == BFLOAT16) { /* each is the upper half of a float32, and the order of a sum's terms is free */
            now[0] = (Lanes)(values[next] << 16), now[1] = (Lanes)(values[next] & 0xFFFF0000);
            then[0] = (Lanes)(earlier[next] << 16), then[1] = (Lanes)(earlier[next] & 0xFFFF0000);
        } else {
            now[0] = (Lanes)values[next], now[1] = (Lanes)values[next + 1];
            then[0] = (Lanes)earlier[next], then[1] = (Lanes)earlier[next + 1];
        }
        add_lanes(&even, now, then);
        add_lanes(&odd, now + 1, then + 1);
    }
    Lanes all_squares = even.squares + odd.squares, all_changes = even.changes + odd.changes;
    float squares = 0, changes = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        squares += all_squares[lane];
        changes += all_changes[lane];
    }
    if (!(squares > 0x1p-70f && squares < 0x1p120f && changes < 0x1p120f)) return false;
    sums->squares += squares;
    sums->squared_changes += changes;
    return true;
}

INLINE void add_widely(Sums *sums, const Float *values, const Float *earlier, size_t count) {
    double squares[LANES] = {0}, changes[LANES] = {0};
    for (size_t at = 0; at < count; at += LANES) {
        size_t lanes = count - at < LANES ? count - at : LANES;
#pragma GCC unroll 1
        for (size_t lane = 0; lane < lanes; lane++) {
            double value = values[at + lane], change = value - earlier[at + lane];
            squares[lane] += value * value;
            changes[lane] += change * change;
        }
    }
    for (size_t lane = 0; lane < LANES; lane++) {
        sums->squares += squares[lane];
        sums->squared_changes += changes[lane];
    }
}

INLINE Sums add_squares(const Sample *sample) {
    const uint8_t *now = sample->values, *then = sample->earlier ? sample->earlier : now;
    Sums sums = {0, 0};
    for (size_t first = 0; first < sample->count; first += BATCH) {
        size_t count = sample->count - first < BATCH ? sample->count - first : BATCH;
        bool is_whole = count == BATCH;
        if (is_whole && sample->element == BFLOAT16) {
            if (add_quickly(&sums, (const void *)(now + 2 * first), (const void *)(then + 2 * first), BFLOAT16)) continue;
        }
        float spare[BATCH], other_spare[BATCH];
        const Float *values = widened(now, sample->element, first, count, spare);
        const Float *earlier = widened(then, sample->element, first, count, other_spare);
        if (!is_whole || !add_quickly(&sums, (const void *)values, (const void *)earlier, FLOAT32)) {
            add_widely(&sums, values, earlier, count);
        }
    }
    return sums;
}

INLINE bool are_finite(uint64_t exponents, const uint8_t *values, size_t nbytes) {
    uint64_t ones = lowest_bits(exponents), last = 0;
    size_t count = nbytes / sizeof(Word);
    const Word *words = (const Word *)values;
    if (nbytes % sizeof(Word)) memcpy(&last, words + count, nbytes % sizeof(Word));
    uint64_t raised = (last & exponents) + ones;
    for (size_t at = 0; at < count; at++) raised |= (words[at] & exponents) + ones;
    return !(raised & ~exponents);
}

#ifdef AVX2
AVX2 static void vector_add_terms(uint8_t *out, Element to, const Term *terms, size_t term_count, size_t total) {
    add_terms(out, to, terms, term_count, total);
}

AVX2 static Sums vector_add_squares(const Sample *sample) { return add_squares(sample); }

AVX2 static bool vector_are_finite(uint64_t exponents, const uint8_t *values, size_t nbytes) {
    return are_finite(exponents, values, nbytes);
}
#endif

void weighted_sum(uint8_t *out, Element to, const Term *terms, size_t term_count, size_t count) {
    BEST(add_terms, out, to, terms, term_count, count);
}

Sums sum_squares(const Sample *sample) { return BEST(add_squares, sample); }

void look_at(Probe *probe, const uint8_t *values, size_t nbytes) {
    uint64_t mark = probe->exponents;
    if (has_exponents(probe) ? !BEST(are_finite, mark, values, nbytes) : !!memchr(values, mark, nbytes)) note_find(probe);
}
