/* The program's C and C++ streams, for output.rs, which flushes them. */
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdio_ext.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): these are the names that the libraries export. */

/* glibc's list of open streams. */
void _IO_list_lock(void);
void _IO_list_unlock(void);
void* _IO_iter_begin(void);
void* _IO_iter_end(void);
void* _IO_iter_next(void* place);
FILE* _IO_iter_file(void* place);

/* Calls `visit` for each C stream that holds output. None can be closed meanwhile. */
void farputi_each_unflushed_stream(void (*visit)(FILE*)) {
    _IO_list_lock();
    for (void* place = _IO_iter_begin(); place != _IO_iter_end(); place = _IO_iter_next(place))
        if (__fpending(_IO_iter_file(place)) > 0)
            visit(_IO_iter_file(place));
    _IO_list_unlock();
}

/* libstdc++'s standard streams have buffers of their own after `sync_with_stdio(false)`; libc++'s
 * never do. The references are weak, so a C program needs neither library. */
#define WEAK(symbol) __asm__(symbol) __attribute__((weak))
extern char narrow_out[] WEAK("_ZSt4cout"), wide_out[] WEAK("_ZSt5wcout");
extern char narrow_err[] WEAK("_ZSt4cerr"), wide_err[] WEAK("_ZSt5wcerr");
extern char narrow_log[] WEAK("_ZSt4clog"), wide_log[] WEAK("_ZSt5wclog");

/* Members of `basic_ios` and `basic_streambuf`, for the character type whose code is C. */
#define MEMBERS(prefix, C)                                                                         \
    void* prefix##_rdbuf(void* ios) WEAK("_ZNKSt9basic_iosI" C "St11char_traitsI" C "EE5rdbufEv"); \
    int prefix##_exceptions(void* ios)                                                             \
        WEAK("_ZNKSt9basic_iosI" C "St11char_traitsI" C "EE10exceptionsEv");                       \
    void prefix##_setstate(void* ios, int state)                                                   \
        WEAK("_ZNSt9basic_iosI" C "St11char_traitsI" C "EE8setstateESt12_Ios_Iostate");            \
    int prefix##_pubsync(void* buffer)                                                             \
        WEAK("_ZNSt15basic_streambufI" C "St11char_traitsI" C "EE7pubsyncEv");
MEMBERS(narrow, "c")
MEMBERS(wide, "w")

/* NOLINTEND(bugprone-reserved-identifier) */

enum { CXX_STREAMS = 6, NARROW_STREAMS = 3, BAD_BIT = 1 };

/* The `basic_ios` of the `nth` standard stream, if that has been constructed. */
static void* ios_of(int nth) {
    char* const streams[CXX_STREAMS] = {narrow_out, narrow_err, narrow_log,
                                        wide_out,   wide_err,   wide_log};
    const ptrdiff_t* table = streams[nth] ? *(const ptrdiff_t**)streams[nth] : NULL;
    /* The C++ ABI keeps the offset of a virtual base there. */
    return table ? streams[nth] + table[-3] : NULL;
}

#define MEMBER(nth, name) ((nth) < NARROW_STREAMS ? narrow_##name : wide_##name)

/* Makes the standard C++ streams take no more output, and says whether there are any. */
bool farputi_stop_cxx_streams(void) {
    bool are_there = false;
    for (int nth = 0; nth < CXX_STREAMS; nth++) {
        void* ios = ios_of(nth);
        are_there |= ios != NULL;
        if (ios && MEMBER(nth, exceptions) && MEMBER(nth, setstate) &&
            !MEMBER(nth, exceptions)(ios))
            MEMBER(nth, setstate)(ios, BAD_BIT);
    }
    return are_there;
}

void farputi_flush_cxx_streams(void) {
    for (int nth = 0; nth < CXX_STREAMS; nth++) {
        void* ios = ios_of(nth);
        void* buffer = ios && MEMBER(nth, rdbuf) ? MEMBER(nth, rdbuf)(ios) : NULL;
        if (buffer && MEMBER(nth, pubsync))
            MEMBER(nth, pubsync)(buffer);
    }
}
