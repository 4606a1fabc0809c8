/* What the programs in this folder share. Each runs the case that its first argument names. */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s, line %d: %s\n", __func__, __LINE__, #condition), _exit(99)))

#define CASE(name)                                                                                 \
    if (count > 1 && strcmp(arguments[1], #name) == 0)                                             \
    return name(), 0

/* Whether the line of /proc/self/smaps that begins with `field` has `text`, for the mapping that
 * holds `address`. An empty field means the mapping's first line. */
static inline bool mapping_has(const volatile void* address, const char* field, const char* text) {
    FILE* maps = fopen("/proc/self/smaps", "r");
    char line[512];
    bool is_it = false, has_it = false;
    while (fgets(line, sizeof line, maps)) {
        char* rest;
        unsigned long start = strtoul(line, &rest, 16), at = (unsigned long)address;
        bool is_first = *rest == '-';
        if (is_first)
            is_it = start <= at && at < strtoul(rest + 1, NULL, 16);
        if (is_it && (*field ? strncmp(line, field, strlen(field)) == 0 : is_first))
            has_it = strstr(line, text) != NULL;
    }
    fclose(maps);
    return has_it;
}

static inline bool succeeds(pid_t child) {
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
}
