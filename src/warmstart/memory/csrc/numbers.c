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

enum { BATCH = MOST_CAST_AT_ONCE, LANES = 16 };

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

/* Sums in doubles, since the squares of a run that diverges overflow float32 long before its values do. */
INLINE Sums add_squares(const Sample *sample) {
    double squares[LANES] = {0}, changes[LANES] = {0};
    Sums sums = {0, 0};
    for (size_t first = 0; first < sample->count; first += BATCH) {
        size_t count = sample->count - first < BATCH ? sample->count - first : BATCH;
        float spare[BATCH], other_spare[BATCH];
        const Float *values = widened(sample->values, sample->element, first, count, spare);
        const Float *earlier = values;
        if (sample->earlier) earlier = widened(sample->earlier, sample->element, first, count, other_spare);
        size_t at = 0;
        for (; at + LANES <= count; at += LANES) {
#pragma GCC unroll 1
            for (size_t lane = 0; lane < LANES; lane++) {
                double value = values[at + lane], change = value - earlier[at + lane];
                squares[lane] += value * value;
                changes[lane] += change * change;
            }
        }
        for (; at < count; at++) {
            double value = values[at], change = value - earlier[at];
            sums.squares += value * value;
            sums.squared_changes += change * change;
        }
    }
    for (size_t lane = 0; lane < LANES; lane++) {
        sums.squares += squares[lane];
        sums.squared_changes += changes[lane];
    }
    return sums;
}

/* One more than an exponent carries into the sign's bit only if it is all ones, as an infinity's or a NaN's is. */
INLINE bool check_exponents(const Floats *floats) {
    uint64_t exponents = floats->exponents, ones = exponents & ~(exponents << 1), last = 0;
    size_t count = floats->nbytes / sizeof(Word);
    const Word *words = (const Word *)floats->values;
    memcpy(&last, words + count, floats->nbytes % sizeof(Word));
    uint64_t raised = (last & exponents) + ones;
    for (size_t at = 0; at < count; at++) raised |= (words[at] & exponents) + ones;
    return !(raised & ~exponents);
}

#ifdef AVX2
AVX2 static void vector_add_terms(uint8_t *out, Element to, const Term *terms, size_t term_count, size_t total) {
    add_terms(out, to, terms, term_count, total);
}

AVX2 static Sums vector_add_squares(const Sample *sample) { return add_squares(sample); }

AVX2 static bool vector_check_exponents(const Floats *floats) { return check_exponents(floats); }
#endif

void weighted_sum(uint8_t *out, Element to, const Term *terms, size_t term_count, size_t count) {
    BEST(add_terms, out, to, terms, term_count, count);
}

Sums sum_squares(const Sample *sample) { return BEST(add_squares, sample); }

bool are_finite(const Floats *floats) { return BEST(check_exponents, floats); }
