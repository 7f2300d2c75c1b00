/* Splits words into planes of bytes, and joins them again. With the width a constant, the compiler vectorises. */

#include "core.h"

#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

INLINE void transpose(uint8_t *words, uint8_t *const *given, size_t width, size_t count, bool joining) {
    uint8_t *planes[8];
    memcpy(planes, given, width * sizeof *planes);
    INDEPENDENT
    for (size_t at = 0; at < count; at++) {
        for (size_t byte = 0; byte < width; byte++) {
            if (joining) {
                words[at * width + byte] = planes[byte][at];
            } else {
                planes[byte][at] = words[at * width + byte];
            }
        }
    }
}

INLINE void by_width(uint8_t *words, uint8_t *const *planes, size_t width, size_t count, bool joining) {
    switch (width) {
    case 1: transpose(words, planes, 1, count, joining); break;
    case 2: transpose(words, planes, 2, count, joining); break;
    case 4: transpose(words, planes, 4, count, joining); break;
    case 8: transpose(words, planes, 8, count, joining); break;
    }
}

INLINE void by_direction(uint8_t *words, uint8_t *const *planes, size_t width, size_t count, bool joining) {
    if (joining) {
        by_width(words, planes, width, count, true);
    } else {
        by_width(words, planes, width, count, false);
    }
}

#ifdef AVX2
AVX2 static void with_avx2(uint8_t *words, uint8_t *const *planes, size_t width, size_t count, bool joining) {
    by_direction(words, planes, width, count, joining);
}
#endif

void transpose_planes(uint8_t *words, uint8_t *const *planes, size_t width, size_t count, bool joining) {
#ifdef AVX2
    if (use_avx2) {
        with_avx2(words, planes, width, count, joining);
        return;
    }
#endif
    by_direction(words, planes, width, count, joining);
}
