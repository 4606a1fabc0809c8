// NVSHMEM's host calls, from a program that has no kernels. It reaches the heap only through those
// calls, so it runs on either heap, and with NVSHMEM_FARPUT_PLATFORM=cpu on any machine.
//
// usage: host CASE [ARGUMENT], for the cases in `main`
#include <climits>
#include <csignal>
#include <string>
#include <vector>

#include <unistd.h>

#include <nvshmem_host.h>
#include <shmem.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#include "check.hpp"

namespace {

constexpr nvshmem_team_t WORLD = NVSHMEM_TEAM_WORLD;
const cudaStream_t STREAM = nullptr;

// NVSHMEM's device library calls CUDA as it starts, so without a GPU only the host library does.
const bool IS_ON_CPU = std::getenv("NVSHMEM_FARPUT_PLATFORM") != nullptr;

void start(unsigned flags = 0, nvshmemx_init_attr_t* attributes = nullptr) {
    CHECK((IS_ON_CPU ? nvshmemx_hostlib_init_attr(flags, attributes)
                     : nvshmemx_init_attr(flags, attributes)) == 0);
    find_neighbours();
}

void finish() { IS_ON_CPU ? nvshmemx_hostlib_finalize() : nvshmem_finalize(); }

template <class T> std::vector<T> read(const T* array, size_t count) {
    std::vector<T> values(count);
    // This call waits for the stream.
    nvshmemx_char_g_on_stream(reinterpret_cast<const char*>(array), me, STREAM);
    nvshmem_getmem(values.data(), array, count * sizeof(T), me);
    return values;
}

template <class T> void write(T* array, const std::vector<T>& values) {
    nvshmem_putmem(array, values.data(), values.size() * sizeof(T), me);
    nvshmem_barrier_all();
}

using Ints = std::vector<int>;

void memory(bool maps_peers) {
    CHECK(nvshmem_malloc(0) == nullptr);
    char* small = static_cast<char*>(nvshmem_malloc(1));
    void* aligned = nvshmem_align(4096, 8);
    CHECK(reinterpret_cast<uintptr_t>(small) % 256 == 0 &&
          reinterpret_cast<uintptr_t>(aligned) % 4096 == 0);
    CHECK(nvshmem_ptr(small, me) == small && nvshmem_ptr(&small, me) == nullptr &&
          nvshmem_ptr(small, pes) == nullptr);
    CHECK((nvshmem_ptr(small, next) != nullptr) == maps_peers);
    CHECK(nvshmem_team_n_pes(NVSHMEM_TEAM_SHARED) == (maps_peers ? pes : 1));
    if (maps_peers && IS_ON_CPU) {
        *static_cast<char*>(nvshmem_ptr(small, next)) = static_cast<char>(me);
        nvshmem_barrier_all();
        CHECK(nvshmem_char_g(small, me) == previous);
    }
    // The check sets NVSHMEM_SYMMETRIC_SIZE far below this.
    const size_t large = 72 << 20;
    char* grown = static_cast<char*>(nvshmem_malloc(large));
    CHECK(grown != nullptr);
    nvshmem_char_p(grown + large - 1, static_cast<char>(me), next);
    nvshmem_barrier_all();
    CHECK(nvshmem_char_g(grown + large - 1, me) == previous);
    CHECK(nvshmem_malloc(size_t{1} << 50) == nullptr);

    std::vector<char> buffer(1 << 16);
    CHECK(nvshmemx_buffer_register(buffer.data(), buffer.size()) == 0);
    CHECK(nvshmemx_buffer_register(buffer.data(), buffer.size()) != 0);
    CHECK(nvshmemx_buffer_unregister(buffer.data()) == 0);
    CHECK(nvshmemx_buffer_unregister(buffer.data()) != 0);
    for (void* object : {static_cast<void*>(small), aligned, static_cast<void*>(grown)}) {
        nvshmem_free(object);
    }
}

#define SCALARS(name, T, value)                                                                    \
    {                                                                                              \
        T* pair = zeroed<T>(2);                                                                    \
        nvshmem_##name##_p(pair, T(value + me), next);                                             \
        nvshmemx_##name##_p_on_stream(pair + 1, T(value - me), next, STREAM);                      \
        CHECK(nvshmemx_##name##_g_on_stream(pair + 1, next, STREAM) == T(value - me));             \
        nvshmem_barrier_all();                                                                     \
        CHECK(nvshmem_##name##_g(pair, me) == T(value + previous));                                \
        nvshmem_free(pair);                                                                        \
    }

void transfers() {
    SCALARS(int8, int8_t, -100)
    SCALARS(short, short, -30000)
    SCALARS(half, half, 2.5F)
    SCALARS(bfloat16, __nv_bfloat16, -8.0F)
    SCALARS(float, float, 0.25F)
    SCALARS(long, long, LONG_MIN / 2)
    SCALARS(double, double, 1e15)

    int *from = zeroed<int>(16), *to = zeroed<int>(16);
    const Ints mine{me, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    write(from, mine);
    nvshmem_int_put(to, mine.data(), 2, next);
    nvshmem_put32_nbi(to + 2, from + 2, 2, next);
    nvshmem_int_iput(to + 4, from + 3, 2, 3, 2, next);
    nvshmemx_int_iput_on_stream(to + 5, from + 7, 2, 1, 2, next, STREAM);
    nvshmemx_putmem_on_stream(to + 8, from, sizeof(int), next, STREAM);
    nvshmemx_barrier_all_on_stream(STREAM);
    CHECK(read(to, 10) == (Ints{previous, 1, 2, 3, 3, 7, 6, 8, previous, 0}));
    nvshmem_barrier_all();

    Ints got(4);
    nvshmem_int_get_nbi(got.data(), from, 2, next);
    nvshmem_int_iget(got.data() + 2, from + 1, 1, 10, 2, next);
    nvshmem_quiet();
    CHECK(got == (Ints{next, 1, 1, 11}));
    nvshmemx_iget128_on_stream(to, from, 1, 2, 2, next, STREAM);
    nvshmemx_int_get_on_stream(to + 8, from, 1, next, STREAM);
    CHECK(read(to, 9) == (Ints{next, 1, 2, 3, 8, 9, 10, 11, next}));
    nvshmem_barrier_all();

    uint64_t* arrived = zeroed<uint64_t>(1);
    nvshmemx_int_put_signal_on_stream(to, from, 1, arrived, 5, NVSHMEM_SIGNAL_SET, next, STREAM);
    nvshmemx_signal_op_on_stream(arrived, 2, NVSHMEM_SIGNAL_ADD, next, STREAM);
    nvshmemx_signal_wait_until_on_stream(arrived, NVSHMEM_CMP_GT, 5, STREAM);
    CHECK(read(to, 1)[0] == previous && nvshmem_signal_fetch(arrived) == 7);

    // The second variable never changes, and the others compare right only with their signs.
    short *variables = zeroed<short>(3), *values = zeroed<short>(3);
    write(to, Ints{0, 1, 0});
    write(values, std::vector<short>{-1, -1, -2});
    nvshmem_short_p(variables, -2, next);
    nvshmem_short_p(variables + 2, -3, next);
    nvshmem_quiet();
    nvshmemx_short_wait_until_all_on_stream(variables, 3, to, NVSHMEM_CMP_LT, 0, STREAM);
    nvshmemx_short_wait_until_all_vector_on_stream(variables, 3, to, NVSHMEM_CMP_LE, values,
                                                   STREAM);
    CHECK(read(variables, 3) == (std::vector<short>{-2, 0, -3}));
}

void atomics() {
    long* counter = zeroed<long>(1);
    nvshmem_long_atomic_add(counter, -10, 0);
    nvshmem_long_atomic_inc(counter, 0);
    CHECK(nvshmem_long_atomic_fetch_inc(counter, 0) < 0);
    nvshmem_barrier_all();
    CHECK(nvshmem_long_atomic_fetch(counter, 0) == -8L * pes);

    int32_t* word = zeroed<int32_t>(2);
    nvshmem_int32_atomic_set(word, -4, next);
    nvshmem_fence();
    CHECK(nvshmem_int32_atomic_compare_swap(word, 4, 1, next) == -4);
    CHECK(nvshmem_int32_atomic_compare_swap(word, -4, 12, next) == -4);
    CHECK(nvshmem_int32_atomic_fetch_and(word, 6, next) == 12);
    CHECK(nvshmem_int32_atomic_fetch_or(word, 5, next) == 4);
    CHECK(nvshmem_int32_atomic_fetch_xor(word, 6, next) == 5);
    CHECK(nvshmem_int32_atomic_swap(word, -1, next) == 3 && nvshmem_int32_g(word + 1, next) == 0);
    double* real = zeroed<double>(1);
    CHECK(nvshmem_double_atomic_swap(real, 0.5, next) == 0 &&
          nvshmem_double_atomic_fetch(real, next) == 0.5);
#if NVSHMEM_VENDOR_MINOR_VERSION >= 8
    CHECK(nvshmemx_double_atomic_fetch_add(real, 1.0, next) == 0.5);
    half* halves = zeroed<half>(2);
    nvshmemx_half_atomic_add(halves + me % 2, half(1.5F), 0);
    nvshmem_barrier_all();
    CHECK(float(nvshmem_half_g(halves + 1, 0)) == 1.5F * float(pes / 2));
#endif
}

// Makes a call at once and on a stream, and checks each result.
#define BOTH(name, expected, ...)                                                                  \
    write(to, Ints(to_len, -1));                                                                   \
    CHECK(nvshmem_##name(__VA_ARGS__) == 0 && read(to, (expected).size()) == (expected));          \
    write(to, Ints(to_len, -1));                                                                   \
    CHECK(nvshmemx_##name##_on_stream(__VA_ARGS__, STREAM) == 0 &&                                 \
          read(to, (expected).size()) == (expected));

void collectives() {
    const size_t to_len = pes + 1;
    int *from = zeroed<int>(pes), *to = zeroed<int>(to_len);
    Ints mine, firsts, sent;
    for (int pe = 0; pe < pes; ++pe) {
        mine.push_back(100 * pe - me), firsts.push_back(-pe), sent.push_back(100 * me - pe);
    }
    write(from, mine);
    const int sum = -pes * (pes - 1) / 2;
    BOTH(int_broadcast, (Ints{-1, 99, -1}), WORLD, to, from, 2, 1)
    BOTH(fcollectmem, firsts, WORLD, to, from, sizeof(int))
    BOTH(int_alltoall, sent, WORLD, to, from, 1)
    BOTH(int_sum_reduce, (Ints{sum, 100 * pes + sum, -1}), WORLD, to, from, 2)
    BOTH(int_min_reduce, Ints{1 - pes}, WORLD, to, from, 1)
    BOTH(int_max_reducescatter, (Ints{100 * me, -1}), WORLD, to, from, 1)

    half* halves = zeroed<half>(1);
    write(halves, std::vector<half>{half(2.0F)});
    nvshmem_half_prod_reduce(WORLD, halves, halves, 1);
    CHECK(float(read(halves, 1)[0]) == float(1 << pes));
    uint8_t* bits = zeroed<uint8_t>(1);
    write(bits, std::vector<uint8_t>{uint8_t(1 << me)});
    nvshmemx_uint8_xor_reduce_on_stream(WORLD, bits, bits, 1, STREAM);
    CHECK(read(bits, 1)[0] == (1 << pes) - 1);
}

void teams() {
    int *mine = zeroed<int>(1), *all = zeroed<int>(pes);
    write(mine, Ints{me});
    const auto members = [=](nvshmem_team_t team) {
        CHECK(nvshmem_int_fcollect(team, all, mine, 1) == 0);
        const Ints found = read(all, nvshmem_team_n_pes(team));
        CHECK(found[nvshmem_team_my_pe(team)] == me &&
              nvshmem_team_translate_pe(team, 0, WORLD) == found[0]);
        CHECK(nvshmem_team_sync(team) == 0);
        return found;
    };
    for (const nvshmem_team_t team :
         {NVSHMEM_TEAM_SHARED, NVSHMEMX_TEAM_NODE, NVSHMEMX_TEAM_SAME_MYPE_NODE}) {
        members(team);
    }

    // Each PE names its own team, as PyTorch does. More are made than can exist at once.
    nvshmem_team_t team = 0, other = 0;
    Ints alike;
    for (int pe = me % 2; pe < pes; pe += 2) {
        alike.push_back(pe);
    }
    for (int round = 0; round < 8; ++round) {
        CHECK(nvshmem_team_split_strided(WORLD, me % 2, 2, int(alike.size()), nullptr, 0, &team) ==
              0);
        CHECK(members(team) == alike);
        nvshmem_team_destroy(team);
    }

    nvshmem_team_config_t config{}, seen{};
    config.num_contexts = 3;
    CHECK(nvshmem_team_split_strided(WORLD, 1, 1, pes - 1, &config, 1, &team) == 0);
    CHECK((team == NVSHMEM_TEAM_INVALID) == (me == 0) && nvshmem_team_my_pe(team) == me - 1);
    CHECK(nvshmem_team_translate_pe(WORLD, 0, team) == -1);
    if (me != 0) {
        nvshmem_team_get_config(team, &seen);
        CHECK(seen.num_contexts == 3);
    }
    nvshmem_team_destroy(team);

    CHECK(nvshmem_team_split_2d(WORLD, 2, nullptr, 0, &team, nullptr, 0, &other) == 0);
    CHECK(members(team)[0] == me / 2 * 2 && members(other) == alike);
    nvshmem_team_destroy(team);
    nvshmem_team_destroy(other);

    // Too many members, members that disagree, and then more teams than NVSHMEM_MAX_TEAMS.
    CHECK(nvshmem_team_split_strided(WORLD, 0, 1, pes + 1, nullptr, 0, &team) != 0);
    CHECK(nvshmem_team_split_strided(WORLD, 0, 1, me == 0 ? 2 : 1, nullptr, 0, &team) != 0);
    int made = 0;
    while (nvshmem_team_split_strided(WORLD, 0, 1, pes, nullptr, 0, &team) == 0) {
        ++made;
    }
    CHECK(team == NVSHMEM_TEAM_INVALID && made == std::atoi(std::getenv("NVSHMEM_MAX_TEAMS")) - 7);
}

// The least that shows a job to work.
void shift() {
    int* inbox = zeroed<int>(1);
    nvshmem_int_p(inbox, me + 1, next);
    nvshmem_barrier_all();
    CHECK(nvshmem_int_g(inbox, me) == previous + 1);
}

// Each goes wrong on PE 1, while the others wait for it.
void go_wrong(const std::string& how) {
    int* inbox = zeroed<int>(1);
    if (me != 1) {
        // Nothing but the watcher can end a wait that is outside the library, as a kernel's is.
        how == "leave" ? void(pause()) : nvshmem_barrier_all();
    } else if (how == "die") {
        std::raise(SIGKILL);
    } else if (how == "leave") {
        std::exit(0);
    } else if (how == "exit") {
        nvshmem_global_exit(7);
    } else if (how == "bad-pe") {
        nvshmem_int_p(inbox, 1, pes);
    } else if (how == "not-symmetric") {
        nvshmem_int_p(&me, 1, 0);
    } else if (how == "bad-team") {
        nvshmem_barrier(99);
    } else if (how == "not-served") {
        nvshmemx_buffer_register_symmetric(inbox, 4, 0);
    }
    CHECK(!"the job goes on");
}

} // namespace

int main(int count, char** arguments) {
    const std::string name = count > 1 ? arguments[1] : "",
                      argument = count > 2 ? arguments[2] : "";
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (name == "calls") {
        CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED);
        start();
        CHECK(nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) == (argument == "mapped" ? me : 0));
        CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_IS_BOOTSTRAPPED);
        memory(argument == "mapped");
        CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_IS_INITIALIZED);
        // Initialisations nest.
        start();
        finish();
        transfers(), atomics(), collectives(), teams();
    } else if (name == "again") {
        start(), finish();
        start(), shift(), finish();
        start(), shift();
    } else if (name == "id") {
        // OpenSHMEM only carries the id, and the ranks are the reverse of its own.
        static nvshmemx_uniqueid_t made = NVSHMEMX_UNIQUEID_INITIALIZER, id;
        shmem_init();
        CHECK(nvshmemx_get_uniqueid(&made) == 0);
        shmem_barrier_all();
        shmem_getmem(&id, &made, sizeof(id), 0);
        const int size = shmem_n_pes(), rank = size - 1 - shmem_my_pe();
        shmem_finalize();
        CHECK(nvshmemx_set_attr_uniqueid_args(rank, size, &id, &attributes) == 0);
        start(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes), shift();
        CHECK(me == rank && pes == size);
    } else if (name == "shmem") {
        shmem_init();
        start(NVSHMEMX_INIT_WITH_SHMEM, &attributes), shift();
        CHECK(me == shmem_my_pe() && pes == shmem_n_pes());
        finish();
        shmem_finalize();
#ifdef WITH_MPI
    } else if (name == "mpi") {
        // The ranks of each parity make a job of their own.
        int rank = 0, size = 0;
        MPI_Comm half_of_world;
        MPI_Init(&count, &arguments);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half_of_world);
        CHECK(nvshmemx_set_attr_mpi_comm_args(&half_of_world, &attributes) == 0);
        start(NVSHMEMX_INIT_WITH_MPI_COMM, &attributes), shift();
        CHECK(me == rank / 2 && pes == (size + 1 - rank % 2) / 2);
        finish();
        MPI_Finalize();
#endif
    } else if (name == "no-finalize") {
        start(), shift();
        return std::printf("verified\n") < 0;
    } else if (name == "at-exit") {
        // It runs after any handler that the library registers as it starts.
        CHECK(std::atexit([] { shift(), finish(), std::printf("verified\n"); }) == 0);
        start();
        return 0;
    } else if (name == "too-early") {
        nvshmem_barrier_all();
    } else if (name == "kernels") {
        // Built without a CUDA source, the program has a module that lacks the header.
        nvshmem_init();
    } else {
        start();
        go_wrong(name);
    }
    finish();
    CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED);
    std::printf("verified\n");
}
