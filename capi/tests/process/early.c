/* A library whose fork handlers are registered before farput's constructor runs. The program uses
 * their counters, which therefore lie in its own static data. */
#include <pthread.h>

int forks_begun, forks_survived;

static void before(void) { forks_begun++; }
static void in_child(void) { forks_survived++; }

__attribute__((constructor)) static void load(void) { pthread_atfork(before, 0, in_child); }
