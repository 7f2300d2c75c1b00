/* A mapped file can be truncated, and another thread can free a tensor. The signal that follows ends only the batch.
 *
 * The handlers are in place only while a batch runs, and pass every other thread's fault to the handler before them.
 */

#define _GNU_SOURCE

#include "core.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const int SIGNALS[2] = {SIGBUS, SIGSEGV};

/* Code that installs a handler during a batch takes ours for the one before it, and may call it or put it back long
 * after. So we have several, and each always stands for the same earlier one: a chain of them can have no loop. */
enum { SLOTS = 8 };

static struct sigaction earlier[2][SLOTS];
static size_t slots_used[2];
static size_t batches_under_way;
static pthread_key_t way_out; /* a sigjmp_buf, in a thread that is running a batch */

static void on_fault(size_t slot, int number, siginfo_t *info, void *context) {
    sigjmp_buf *escape = pthread_getspecific(way_out);
    if (escape && info->si_code > 0) siglongjmp(*escape, 1); /* a signal that someone sent is no fault */
    const struct sigaction *theirs = &earlier[number == SIGSEGV][slot];
    if (theirs->sa_handler == SIG_DFL || theirs->sa_handler == SIG_IGN) {
        sigaction(number, theirs, NULL);
        if (info->si_code <= 0) raise(number); /* a real fault repeats by itself */
    } else if (theirs->sa_flags & SA_SIGINFO) {
        theirs->sa_sigaction(number, info, context);
    } else {
        theirs->sa_handler(number);
    }
}

#define HANDLER(slot) \
    static void handler_##slot(int number, siginfo_t *info, void *context) { on_fault(slot, number, info, context); }
HANDLER(0) HANDLER(1) HANDLER(2) HANDLER(3) HANDLER(4) HANDLER(5) HANDLER(6) HANDLER(7)

static void (*const HANDLERS[SLOTS])(int, siginfo_t *, void *) = {
    handler_0, handler_1, handler_2, handler_3, handler_4, handler_5, handler_6, handler_7,
};

/* SLOTS: the action is not ours. */
static size_t slot_of(const struct sigaction *action) {
    size_t slot = 0;
    while (slot < SLOTS && action->sa_sigaction != HANDLERS[slot]) slot++;
    return slot;
}

static size_t slot_to_stand_for(const struct sigaction *theirs, size_t at) {
    for (size_t slot = 0; slot < slots_used[at]; slot++) {
        if (earlier[at][slot].sa_sigaction == theirs->sa_sigaction) return slot;
    }
    return slots_used[at] < SLOTS ? slots_used[at]++ : SLOTS - 1;
}

static void forget_parents_batches(void) {
    if (batches_under_way) {
        batches_under_way = 1;
        lower_guard();
    }
}

bool set_up_guard(void) {
    return !pthread_key_create(&way_out, NULL) && !pthread_atfork(NULL, NULL, forget_parents_batches);
}

void raise_guard(void) {
    struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK}, found;
    sigemptyset(&ours.sa_mask);
    batches_under_way++;
    for (size_t at = 0; at < 2; at++) {
        if (!sigaction(SIGNALS[at], NULL, &found) && slot_of(&found) == SLOTS) {
            size_t slot = slot_to_stand_for(&found, at);
            earlier[at][slot] = found;
            ours.sa_sigaction = HANDLERS[slot];
            sigaction(SIGNALS[at], &ours, NULL);
        }
    }
}

void lower_guard(void) {
    if (--batches_under_way) return;
    for (size_t at = 0; at < 2; at++) {
        struct sigaction found;
        if (!sigaction(SIGNALS[at], NULL, &found) && slot_of(&found) < SLOTS) {
            sigaction(SIGNALS[at], &earlier[at][slot_of(&found)], NULL);
        }
    }
}

bool run_guarded(const Batch *batch) {
    sigset_t faults, mask;
    sigemptyset(&faults);
    sigaddset(&faults, SIGBUS);
    sigaddset(&faults, SIGSEGV);
    pthread_sigmask(SIG_UNBLOCK, &faults, &mask); /* a fault that is blocked kills */
    sigjmp_buf escape;
    volatile bool finished = false;
    if (!sigsetjmp(escape, 0)) {
        pthread_setspecific(way_out, &escape);
        run_batch(batch);
        finished = true;
    }
    pthread_setspecific(way_out, NULL);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    return finished;
}

static bool is_cached(uint8_t *mapping, size_t nbytes, size_t page_bytes) {
    unsigned char pages[1024];
    for (size_t at = 0, count; at < nbytes; at += count * page_bytes) {
        count = (nbytes - at + page_bytes - 1) / page_bytes;
        count = count < sizeof pages ? count : sizeof pages;
        if (mincore(mapping + at, count * page_bytes, (void *)pages)) return false;
        for (size_t page = 0; page < count; page++) {
            if (!(pages[page] & 1)) return false;
        }
    }
    return true;
}

/* The mapping lasts for one batch, so that the file's pages do not add up in the process's resident memory. */
bool run_mapped(Batch batch, int descriptor, uint64_t offset_bytes) {
    size_t page_bytes = sysconf(_SC_PAGESIZE);
    size_t lead = offset_bytes % page_bytes, length = lead + batch.data_bytes;
    uint8_t *mapping = mmap(NULL, length, PROT_READ, MAP_SHARED, descriptor, offset_bytes - lead);
    if (mapping == MAP_FAILED) return false;
    bool finished = is_cached(mapping, length, page_bytes);
    if (finished) {
#ifdef MADV_POPULATE_READ
        madvise(mapping, length, MADV_POPULATE_READ); /* one call in place of a fault for every few pages */
#endif
        batch.data = mapping + lead;
        finished = run_guarded(&batch);
    }
    munmap(mapping, length);
    struct stat status; /* past the end of a file, the rest of its last page reads as zeros without a fault */
    return finished && !fstat(descriptor, &status) && (uint64_t)status.st_size >= offset_bytes + batch.data_bytes;
}
