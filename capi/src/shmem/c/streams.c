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
/* The virtual tables of `ofstream`, `fstream`, `wofstream` and `wfstream`. */
extern char narrow_ofstream[] WEAK("_ZTVSt14basic_ofstreamIcSt11char_traitsIcEE");
extern char narrow_fstream[] WEAK("_ZTVSt13basic_fstreamIcSt11char_traitsIcEE");
extern char wide_ofstream[] WEAK("_ZTVSt14basic_ofstreamIwSt11char_traitsIwEE");
extern char wide_fstream[] WEAK("_ZTVSt13basic_fstreamIwSt11char_traitsIwEE");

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

/* A C++ stream, as output.rs knows it too. */
typedef struct {
    void* ios;
    bool is_wide;
} Stream;

typedef void Visit(void* list, Stream stream);

#define MEMBER(is_wide, name) ((is_wide) ? wide_##name : narrow_##name)

/* An object points this far into its virtual table, which begins with the offset of its
 * `basic_ios`. The C++ ABI says so. */
enum { TABLE_START = 3 * sizeof(ptrdiff_t) };

/* Visits the standard streams that have been constructed. */
void farputi_each_standard_stream(Visit* visit, void* list) {
    char* const streams[] = {narrow_out, narrow_err, narrow_log, wide_out, wide_err, wide_log};
    for (int nth = 0; nth < 6; nth++) {
        const char* table = streams[nth] ? *(const char**)streams[nth] : NULL;
        if (table)
            visit(list,
                  (Stream){streams[nth] + *(const ptrdiff_t*)(table - TABLE_START), nth >= 3});
    }
}

/* Visits the file streams that begin from `first` up to `end` in the `len` bytes of static data at
 * `data`. It reads them through `view`, since the program may have protected its own pages.
 *
 * No list of such streams exists. One is known by its virtual table, and by its pointer to the
 * buffer within itself. */
void farputi_each_file_stream(char* data, char* view, size_t len, size_t first, size_t end,
                              Visit* visit, void* list) {
    const char* const tables[] = {narrow_ofstream, narrow_fstream, wide_ofstream, wide_fstream};
    for (int nth = 0; nth < 4; nth++) {
        const bool is_wide = nth >= 2;
        if (!tables[nth] || !MEMBER(is_wide, rdbuf))
            continue;
        /* `rdbuf` reads within this much of a `basic_ios`. */
        const size_t to_ios = *(const size_t*)tables[nth], ios_len = 256;
        for (size_t at = first; at < end && at + to_ios + ios_len <= len; at += sizeof(void*)) {
            if (*(const char**)(view + at) != tables[nth] + TABLE_START)
                continue;
            const char* buffer = MEMBER(is_wide, rdbuf)(view + at + to_ios);
            if (data + at < buffer && buffer < data + at + to_ios)
                visit(list, (Stream){data + at + to_ios, is_wide});
        }
    }
}

/* Makes the stream take no more output, unless that would throw. */
void farputi_stop_stream(Stream stream) {
    enum { BAD_BIT = 1 };
    if (MEMBER(stream.is_wide, exceptions) && MEMBER(stream.is_wide, setstate) &&
        !MEMBER(stream.is_wide, exceptions)(stream.ios))
        MEMBER(stream.is_wide, setstate)(stream.ios, BAD_BIT);
}

void farputi_flush_stream(Stream stream) {
    void* buffer = MEMBER(stream.is_wide, rdbuf) ? MEMBER(stream.is_wide, rdbuf)(stream.ios) : NULL;
    if (buffer && MEMBER(stream.is_wide, pubsync))
        MEMBER(stream.is_wide, pubsync)(buffer);
}
