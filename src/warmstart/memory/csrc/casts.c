/* Casts among float32, float16 and bfloat16, by way of float32. They round to nearest even, and give a NaN the bits
 * that NumPy and ml_dtypes give it on x86. Integer arithmetic keeps them independent of a flush-to-zero setting. */

#include "core.h"

#define MAGNITUDE 0x7FFFFFFFU
#define INFINITY32 0x7F800000U
#define INFINITY16 0x7C00U

enum { DROPPED_BITS = 13, BIAS_DIFFERENCE = 127 - 15 }; /* between float32 and float16 */

static inline uint32_t shift_rounding(uint32_t bits, unsigned shift) {
    uint32_t is_odd = (bits >> shift) & 1;
    return (bits + (1U << (shift - 1)) - 1 + is_odd) >> shift;
}

static inline uint16_t to_bfloat16(uint32_t bits) {
    uint32_t quiet_nan = ((bits >> 16) & 0x8000) | 0x7FC0;
    return (bits & MAGNITUDE) > INFINITY32 ? quiet_nan : shift_rounding(bits, 16);
}

static inline uint16_t to_float16(uint32_t bits) {
    uint32_t sign = (bits >> 16) & 0x8000, magnitude = bits & MAGNITUDE, mantissa = bits & 0x7FFFFF;
    int exponent = (int)(magnitude >> 23) - BIAS_DIFFERENCE;
    if (magnitude > INFINITY32) {
        uint32_t payload = mantissa >> DROPPED_BITS;
        return sign | INFINITY16 | (payload ? payload : 1);
    }
    if (exponent >= 31) return sign | INFINITY16;
    if (exponent > 0) return sign | shift_rounding(magnitude - (BIAS_DIFFERENCE << 23), DROPPED_BITS);
    if (exponent < -10) return sign;
    return sign | shift_rounding(mantissa | 0x800000, DROPPED_BITS + 1 - exponent); /* subnormal */
}

static inline uint32_t from_float16(uint32_t bits) {
    uint32_t sign = (bits & 0x8000) << 16, magnitude = bits & 0x7FFF;
    if (magnitude >= INFINITY16) return sign | INFINITY32 | magnitude << DROPPED_BITS;
    if (!magnitude) return sign;
    int shift = magnitude < 0x400 ? __builtin_clz(magnitude) - 21 : 0; /* a subnormal's leading one moves up */
    return sign | ((magnitude << shift << DROPPED_BITS) + ((uint32_t)(BIAS_DIFFERENCE - shift) << 23));
}

/* Tensors need not be aligned to their elements. */
typedef uint16_t __attribute__((aligned(1), may_alias)) Half;
typedef uint32_t __attribute__((aligned(1), may_alias)) Single;

INLINE void widen(Single *restrict out, const Half *restrict values, Element from, size_t count) {
    if (from == BFLOAT16) {
        for (size_t at = 0; at < count; at++) out[at] = (uint32_t)values[at] << 16;
    } else {
        for (size_t at = 0; at < count; at++) out[at] = from_float16(values[at]);
    }
}

INLINE void narrow(Half *restrict out, Element to, const Single *restrict values, size_t count) {
    if (to == BFLOAT16) {
        for (size_t at = 0; at < count; at++) out[at] = to_bfloat16(values[at]);
    } else {
        for (size_t at = 0; at < count; at++) out[at] = to_float16(values[at]);
    }
}

#ifdef AVX2
/* The compiler vectorises bfloat16's loops. The processor converts float16, except that it would change a NaN. */

AVX2 static inline bool has_nan(__m256 values) {
    return _mm256_movemask_ps(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

AVX2 static void vector_widen(Single *out, const Half *values, Element from, size_t count) {
    size_t at = 0;
    for (; from == FLOAT16 && at + 8 <= count; at += 8) {
        __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128((const void *)(values + at)));
        if (has_nan(wide)) break;
        _mm256_storeu_ps((void *)(out + at), wide);
    }
    widen(out + at, values + at, from, count - at);
}

AVX2 static void vector_narrow(Half *out, Element to, const Single *values, size_t count) {
    size_t at = 0;
    for (; to == FLOAT16 && at + 8 <= count; at += 8) {
        __m256 wide = _mm256_loadu_ps((const void *)(values + at));
        if (has_nan(wide)) break;
        _mm_storeu_si128((void *)(out + at), _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    }
    narrow(out + at, to, values + at, count - at);
}
#else
#define vector_widen widen
#define vector_narrow narrow
#endif

void cast(uint8_t *out, Element to, const uint8_t *values, Element from, size_t count) {
    uint32_t between[MOST_CAST_AT_ONCE];
    if (from != FLOAT32) {
        Single *wide = to == FLOAT32 ? (Single *)out : between;
        use_avx2 ? vector_widen(wide, (const Half *)values, from, count)
                 : widen(wide, (const Half *)values, from, count);
        values = (const uint8_t *)wide;
    }
    if (to != FLOAT32) {
        use_avx2 ? vector_narrow((Half *)out, to, (const Single *)values, count)
                 : narrow((Half *)out, to, (const Single *)values, count);
    }
}
