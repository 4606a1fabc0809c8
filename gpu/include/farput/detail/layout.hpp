// Generated from gpu/src/layout and core/src/queue, which explain each field. Do not edit:
// run `REGENERATE=1 cargo test -p farput-gpu`.
// clang-format off
#pragma once

// NVRTC has no `offsetof`, so only the other compilers check offsets.
#ifdef __CUDACC_RTC__
#define FARPUT_FIELD_AT(type, field, offset) static_assert(sizeof(type) > (offset))
#else
#define FARPUT_FIELD_AT(type, field, offset) static_assert(__builtin_offsetof(type, field) == (offset))
#endif

namespace farput {

using u32 = unsigned int;
using u64 = unsigned long long;


enum class Status : u32 {
    Ok = 0,
    PeerFailed = 1,
    PeerFinished = 2,
    BadOpcode = 3,
    BadPe = 4,
    NotSymmetric = 5,
    Misaligned = 6,
    BadBuffer = 7,
    Unsupported = 8,
    Stopped = 9,
    Timeout = 10,
    WrongVersion = 11,
    BadCall = 12,
};

enum class Compare : u32 {
    Eq = 0,
    Ne = 1,
    Gt = 2,
    Ge = 3,
    Lt = 4,
    Le = 5,
};

enum class SignalOp : u32 {
    Set = 0,
    Add = 1,
};

enum class Reduction : u32 {
    Sum = 0,
    Max = 1,
    Min = 2,
    Product = 3,
    And = 4,
    Or = 5,
    Xor = 6,
};

namespace detail {

constexpr u64 LAYOUT_VERSION = 3U;
constexpr u64 FORMAT_SHIFT = 16U;
constexpr u64 NEEDS_DIRECT = 9223372036854775808U;
constexpr u64 FLAG_ON_HOST = 1U;
constexpr u64 FLAG_DIRECT = 2U;
constexpr u64 FLAG_NO_ATOMICS = 4U;
constexpr u64 FLAG_EAGER = 8U;
constexpr u64 FLAG_NIC = 16U;
constexpr u64 FLAG_NO_STORE = 32U;
constexpr u64 FLAG_ORDERED = 64U;
constexpr u64 RINGS_SHIFT = 16U;
constexpr u64 ONLY_RING_SHIFT = 24U;
constexpr u64 MOST_RINGS = 64U;
constexpr u64 REPLY_SLOTS = 4096U;
constexpr u64 STAGING_SLOTS = 128U;
constexpr u64 MOST_SEGMENTS = 32U;
constexpr u64 STAGING_BYTES = 32768U;
constexpr u64 AWAITED_PROXY = 1U;
constexpr u64 AWAITED_MEMBER = 2U;
constexpr u64 AWAITED_GONE = 9223372036854775808U;
constexpr u64 WAIT_RECORDS = 256U;
constexpr u64 NO_COMPARE = 0U;
constexpr u64 TEAMS = 64U;
constexpr u64 TEAM_BYTES = 1024U;
constexpr u64 RULE_SAME_CALL = 0U;
constexpr u64 RULE_TEAM_IN_STEP = 1U;
constexpr u64 RULE_NO_OVERLAP = 2U;
constexpr u64 RULE_INTEGERS = 3U;
constexpr u64 RULE_FEW_MEMBERS = 4U;
constexpr u64 RULE_OWN_TEAM = 5U;
constexpr u64 RULE_MEMBER_GAVE_UP = 6U;
constexpr u64 RULE_PEER_ATOMICS = 7U;
constexpr u64 RULE_NEEDS_PROXY = 8U;
constexpr u64 OP_STORE = 1U;
constexpr u64 OP_LOAD = 5U;
constexpr u64 OP_PUT = 9U;
constexpr u64 OP_GET = 10U;
constexpr u64 OP_PUT_SIGNAL_SET = 11U;
constexpr u64 OP_PUT_SIGNAL_ADD = 12U;
constexpr u64 OP_FENCE = 13U;
constexpr u64 OP_QUIET = 14U;
constexpr u64 OP_MORE = 15U;
constexpr u64 OP_ATOMIC = 16U;
constexpr u64 OP_LONG_ATOMIC = 32U;
constexpr u64 OPCODE_SHIFT = 2U;
constexpr u64 PE_SHIFT = 8U;
constexpr u64 OFFSET_SHIFT = 24U;
constexpr u64 GENERATION_SHIFT = 16U;
constexpr u64 LAST_GENERATION = 16777215U;
constexpr u64 REPLY_GENERATION_SHIFT = 32U;
constexpr u64 REPLY_STATUS_SHIFT = 56U;
constexpr u64 MLX5_WRITE = 8U;
constexpr u64 MLX5_READ = 16U;
constexpr u64 MLX5_COMPARE_SWAP = 17U;
constexpr u64 MLX5_FETCH_ADD = 18U;
constexpr u64 MLX5_SIGNALLED = 8U;
constexpr u64 MLX5_FENCED = 128U;
constexpr u64 MLX5_INLINE = 2147483648U;
constexpr u64 MLX5_COMPLETED = 0U;
constexpr u64 MLX5_NO_COMPLETION = 15U;
constexpr u64 MLX5_SMALLEST_WINDOW = 256U;
constexpr u64 STATUS_OK = 0U;
constexpr u64 STATUS_PEER_FAILED = 1U;
constexpr u64 STATUS_PEER_FINISHED = 2U;
constexpr u64 STATUS_BAD_OPCODE = 3U;
constexpr u64 STATUS_BAD_PE = 4U;
constexpr u64 STATUS_NOT_SYMMETRIC = 5U;
constexpr u64 STATUS_MISALIGNED = 6U;
constexpr u64 STATUS_BAD_BUFFER = 7U;
constexpr u64 STATUS_UNSUPPORTED = 8U;
constexpr u64 STATUS_STOPPED = 9U;
constexpr u64 STATUS_TIMEOUT = 10U;
constexpr u64 STATUS_WRONG_VERSION = 11U;
constexpr u64 STATUS_BAD_CALL = 12U;
constexpr u64 ATOMIC_FETCH = 0U;
constexpr u64 ATOMIC_SWAP = 1U;
constexpr u64 ATOMIC_COMPARE_SWAP = 2U;
constexpr u64 ATOMIC_ADD = 3U;
constexpr u64 ATOMIC_AND = 4U;
constexpr u64 ATOMIC_OR = 5U;
constexpr u64 ATOMIC_XOR = 6U;
constexpr u64 ATOMIC_FLOAT_ADD = 7U;
constexpr u64 STREAM_THREADS = 512U;
constexpr u64 STREAM_BYTES_PER_BLOCK = 65536U;
constexpr u64 STREAM_MOST_BLOCKS = 256U;
constexpr u64 STREAM_STRIDED_BYTES = 32U;
constexpr u64 STREAM_BYTES_PER_WARP = 2048U;
constexpr u64 STAGE_OPEN = 1U;
constexpr u64 STAGE_MOVE = 2U;
constexpr u64 STAGE_CLOSE = 4U;

enum class ElementType : u32 {
    U8 = 0,
    U16 = 1,
    U32 = 2,
    U64 = 3,
    I8 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    F32 = 8,
    F64 = 9,
    Half = 10,
    Bfloat16 = 11,
};
constexpr u64 MOST_MEMBERS = 128U;
constexpr u64 COLLECTIVE_THREADS = 256U;
constexpr u64 RUN_BYTES = 4096U;
constexpr u64 SLICE_ALIGN = 128U;
constexpr u64 TAG_SHIFT = 40U;
constexpr u64 LENGTH_BITS = 19U;
constexpr u64 PACKET_MASK = 18443929089865777127U;
constexpr u64 NO_RANK = 4294967295U;

enum class Collective : u32 {
    AllReduce = 0,
    Reduce = 1,
    ReduceScatter = 2,
    AllGather = 3,
    Broadcast = 4,
    AllToAll = 5,
    Uneven = 6,
    SendReceive = 7,
};

enum class Failure : u32 {
    None = 0,
    Failed = 1,
    Finished = 2,
    Timeout = 3,
    Mismatch = 4,
    BadCall = 5,
    Rebuild = 6,
};

struct Handle {
    u64 version;
    u64 report;
    u64 state;
    u64 pe;
    u64 size;
    u64 options;
    u64 timeout_ns;
    u64 heap;
    u64 heap_offset;
    u64 heap_size;
    u64 spaced_pes;
    u64 atomic_pes;
    u64 to_first_heap;
    u64 heap_stride;
    u64 peers;
    u64 teams;
};
static_assert(sizeof(Handle) == 128);
FARPUT_FIELD_AT(Handle, version, 0);
FARPUT_FIELD_AT(Handle, report, 8);
FARPUT_FIELD_AT(Handle, state, 16);
FARPUT_FIELD_AT(Handle, pe, 24);
FARPUT_FIELD_AT(Handle, size, 32);
FARPUT_FIELD_AT(Handle, options, 40);
FARPUT_FIELD_AT(Handle, timeout_ns, 48);
FARPUT_FIELD_AT(Handle, heap, 56);
FARPUT_FIELD_AT(Handle, heap_offset, 64);
FARPUT_FIELD_AT(Handle, heap_size, 72);
FARPUT_FIELD_AT(Handle, spaced_pes, 80);
FARPUT_FIELD_AT(Handle, atomic_pes, 88);
FARPUT_FIELD_AT(Handle, to_first_heap, 96);
FARPUT_FIELD_AT(Handle, heap_stride, 104);
FARPUT_FIELD_AT(Handle, peers, 112);
FARPUT_FIELD_AT(Handle, teams, 120);

struct SegmentEntry {
    u64 address;
    u64 len;
    u64 offset;
    u64 flags;
    u64 peers;
    u64 padding[3];
};
static_assert(sizeof(SegmentEntry) == 64);
FARPUT_FIELD_AT(SegmentEntry, address, 0);
FARPUT_FIELD_AT(SegmentEntry, len, 8);
FARPUT_FIELD_AT(SegmentEntry, offset, 16);
FARPUT_FIELD_AT(SegmentEntry, flags, 24);
FARPUT_FIELD_AT(SegmentEntry, peers, 32);
FARPUT_FIELD_AT(SegmentEntry, padding, 40);

struct Members {
    u64 start;
    u64 stride;
    u64 size;
    u64 rank;
    u64 slot;
    u64 serial;
};
static_assert(sizeof(Members) == 48);
FARPUT_FIELD_AT(Members, start, 0);
FARPUT_FIELD_AT(Members, stride, 8);
FARPUT_FIELD_AT(Members, size, 16);
FARPUT_FIELD_AT(Members, rank, 24);
FARPUT_FIELD_AT(Members, slot, 32);
FARPUT_FIELD_AT(Members, serial, 40);

struct WaitRecord {
    u64 stamp;
    u64 who;
    u64 awaited;
    u64 compare;
    u64 value;
    u64 seen;
    u64 waited_ns;
    u64 status;
};
static_assert(sizeof(WaitRecord) == 64);
FARPUT_FIELD_AT(WaitRecord, stamp, 0);
FARPUT_FIELD_AT(WaitRecord, who, 8);
FARPUT_FIELD_AT(WaitRecord, awaited, 16);
FARPUT_FIELD_AT(WaitRecord, compare, 24);
FARPUT_FIELD_AT(WaitRecord, value, 32);
FARPUT_FIELD_AT(WaitRecord, seen, 40);
FARPUT_FIELD_AT(WaitRecord, waited_ns, 48);
FARPUT_FIELD_AT(WaitRecord, status, 56);

struct Report {
    u64 header_version;
    u64 code;
    u64 details[3];
    u64 awaited;
    u64 timeout_ns;
    u64 acknowledged;
    u64 acknowledged_drops;
    u64 acknowledged_losses[64];
};
static_assert(sizeof(Report) == 584);
FARPUT_FIELD_AT(Report, header_version, 0);
FARPUT_FIELD_AT(Report, code, 8);
FARPUT_FIELD_AT(Report, details, 16);
FARPUT_FIELD_AT(Report, awaited, 40);
FARPUT_FIELD_AT(Report, timeout_ns, 48);
FARPUT_FIELD_AT(Report, acknowledged, 56);
FARPUT_FIELD_AT(Report, acknowledged_drops, 64);
FARPUT_FIELD_AT(Report, acknowledged_losses, 72);

struct ContextState {
    u64 slow_path_bits;
    u64 status_due_ns;
    u64 stopped;
    u64 failures;
    u64 acknowledged;
    u64 drops;
    u64 acknowledged_drops;
    u64 padding[9];
    u64 report;
    u64 pe;
    u64 size;
    u64 mlx5;
    u64 segments_used;
    u64 has_device_segment;
    u64 constant_padding[10];
    SegmentEntry segments[32];
    u64 recording[512];
};
static_assert(sizeof(ContextState) == 6400);
FARPUT_FIELD_AT(ContextState, slow_path_bits, 0);
FARPUT_FIELD_AT(ContextState, status_due_ns, 8);
FARPUT_FIELD_AT(ContextState, stopped, 16);
FARPUT_FIELD_AT(ContextState, failures, 24);
FARPUT_FIELD_AT(ContextState, acknowledged, 32);
FARPUT_FIELD_AT(ContextState, drops, 40);
FARPUT_FIELD_AT(ContextState, acknowledged_drops, 48);
FARPUT_FIELD_AT(ContextState, padding, 56);
FARPUT_FIELD_AT(ContextState, report, 128);
FARPUT_FIELD_AT(ContextState, pe, 136);
FARPUT_FIELD_AT(ContextState, size, 144);
FARPUT_FIELD_AT(ContextState, mlx5, 152);
FARPUT_FIELD_AT(ContextState, segments_used, 160);
FARPUT_FIELD_AT(ContextState, has_device_segment, 168);
FARPUT_FIELD_AT(ContextState, constant_padding, 176);
FARPUT_FIELD_AT(ContextState, segments, 256);
FARPUT_FIELD_AT(ContextState, recording, 2304);

struct RingMemory {
    u64 cells;
    u64 capacity;
    u64 replies;
    u64 status;
    u64 descriptor;
    u64 staging;
    u64 staging_slots;
    u64 index;
};
static_assert(sizeof(RingMemory) == 64);
FARPUT_FIELD_AT(RingMemory, cells, 0);
FARPUT_FIELD_AT(RingMemory, capacity, 8);
FARPUT_FIELD_AT(RingMemory, replies, 16);
FARPUT_FIELD_AT(RingMemory, status, 24);
FARPUT_FIELD_AT(RingMemory, descriptor, 32);
FARPUT_FIELD_AT(RingMemory, staging, 40);
FARPUT_FIELD_AT(RingMemory, staging_slots, 48);
FARPUT_FIELD_AT(RingMemory, index, 56);

struct RingState {
    u64 write_index;
    u64 write_padding[15];
    u64 read_index;
    u64 completed;
    u64 asked;
    u64 fenced;
    u64 acknowledged_losses;
    u64 read_padding[11];
    u64 polling_read;
    u64 polling_completed;
    u64 polling_status;
    u64 polling_padding[13];
    RingMemory memory;
    u64 memory_padding[8];
    u64 locks[4224];
};
static_assert(sizeof(RingState) == 34304);
FARPUT_FIELD_AT(RingState, write_index, 0);
FARPUT_FIELD_AT(RingState, write_padding, 8);
FARPUT_FIELD_AT(RingState, read_index, 128);
FARPUT_FIELD_AT(RingState, completed, 136);
FARPUT_FIELD_AT(RingState, asked, 144);
FARPUT_FIELD_AT(RingState, fenced, 152);
FARPUT_FIELD_AT(RingState, acknowledged_losses, 160);
FARPUT_FIELD_AT(RingState, read_padding, 168);
FARPUT_FIELD_AT(RingState, polling_read, 256);
FARPUT_FIELD_AT(RingState, polling_completed, 264);
FARPUT_FIELD_AT(RingState, polling_status, 272);
FARPUT_FIELD_AT(RingState, polling_padding, 280);
FARPUT_FIELD_AT(RingState, memory, 384);
FARPUT_FIELD_AT(RingState, memory_padding, 448);
FARPUT_FIELD_AT(RingState, locks, 512);

struct QueueDesc {
    u64 read_index;
    u64 read_padding[7];
    u64 write_index;
    u64 write_padding[7];
};
static_assert(sizeof(QueueDesc) == 128);
FARPUT_FIELD_AT(QueueDesc, read_index, 0);
FARPUT_FIELD_AT(QueueDesc, read_padding, 8);
FARPUT_FIELD_AT(QueueDesc, write_index, 64);
FARPUT_FIELD_AT(QueueDesc, write_padding, 72);

struct RingStatus {
    u64 completed;
    u64 completed_padding[7];
    u64 failures;
    u64 failed_pe;
    u64 losses;
    u64 lost_pe;
    u64 fault;
    u64 fault_index;
    u64 fault_details[3];
    u64 drops;
    u64 dropped_pe;
    u64 fault_padding[5];
    u64 halt;
    u64 roles;
    u64 reply_groups;
    u64 doorbell;
    u64 halt_padding[4];
};
static_assert(sizeof(RingStatus) == 256);
FARPUT_FIELD_AT(RingStatus, completed, 0);
FARPUT_FIELD_AT(RingStatus, completed_padding, 8);
FARPUT_FIELD_AT(RingStatus, failures, 64);
FARPUT_FIELD_AT(RingStatus, failed_pe, 72);
FARPUT_FIELD_AT(RingStatus, losses, 80);
FARPUT_FIELD_AT(RingStatus, lost_pe, 88);
FARPUT_FIELD_AT(RingStatus, fault, 96);
FARPUT_FIELD_AT(RingStatus, fault_index, 104);
FARPUT_FIELD_AT(RingStatus, fault_details, 112);
FARPUT_FIELD_AT(RingStatus, drops, 136);
FARPUT_FIELD_AT(RingStatus, dropped_pe, 144);
FARPUT_FIELD_AT(RingStatus, fault_padding, 152);
FARPUT_FIELD_AT(RingStatus, halt, 192);
FARPUT_FIELD_AT(RingStatus, roles, 200);
FARPUT_FIELD_AT(RingStatus, reply_groups, 208);
FARPUT_FIELD_AT(RingStatus, doorbell, 216);
FARPUT_FIELD_AT(RingStatus, halt_padding, 224);

struct Mlx5Table {
    u64 largest;
    u64 heap_address;
    u64 heap_key;
    u64 staging_address;
    u64 staging_key;
    u64 results;
    u64 results_address;
    u64 results_key;
    u64 reorders_writes;
    u64 constant_padding[7];
    u64 fences;
    u64 fence_padding[15];
};
static_assert(sizeof(Mlx5Table) == 256);
FARPUT_FIELD_AT(Mlx5Table, largest, 0);
FARPUT_FIELD_AT(Mlx5Table, heap_address, 8);
FARPUT_FIELD_AT(Mlx5Table, heap_key, 16);
FARPUT_FIELD_AT(Mlx5Table, staging_address, 24);
FARPUT_FIELD_AT(Mlx5Table, staging_key, 32);
FARPUT_FIELD_AT(Mlx5Table, results, 40);
FARPUT_FIELD_AT(Mlx5Table, results_address, 48);
FARPUT_FIELD_AT(Mlx5Table, results_key, 56);
FARPUT_FIELD_AT(Mlx5Table, reorders_writes, 64);
FARPUT_FIELD_AT(Mlx5Table, constant_padding, 72);
FARPUT_FIELD_AT(Mlx5Table, fences, 128);
FARPUT_FIELD_AT(Mlx5Table, fence_padding, 136);

struct Mlx5Queue {
    u64 entries;
    u64 slots;
    u64 completions;
    u64 completion_slots;
    u64 window;
    u64 send_record;
    u64 completion_record;
    u64 doorbell;
    u64 doorbell_step;
    u64 number;
    u64 remote_address;
    u64 remote_key;
    u64 verdict;
    u64 constant_padding[3];
    u64 reserved;
    u64 reserved_padding[15];
    u64 published;
    u64 doorbells;
    u64 fences_obeyed;
    u64 published_padding[13];
    u64 completed;
    u64 broken;
    u64 acknowledged_lost;
    u64 completed_padding[13];
};
static_assert(sizeof(Mlx5Queue) == 512);
FARPUT_FIELD_AT(Mlx5Queue, entries, 0);
FARPUT_FIELD_AT(Mlx5Queue, slots, 8);
FARPUT_FIELD_AT(Mlx5Queue, completions, 16);
FARPUT_FIELD_AT(Mlx5Queue, completion_slots, 24);
FARPUT_FIELD_AT(Mlx5Queue, window, 32);
FARPUT_FIELD_AT(Mlx5Queue, send_record, 40);
FARPUT_FIELD_AT(Mlx5Queue, completion_record, 48);
FARPUT_FIELD_AT(Mlx5Queue, doorbell, 56);
FARPUT_FIELD_AT(Mlx5Queue, doorbell_step, 64);
FARPUT_FIELD_AT(Mlx5Queue, number, 72);
FARPUT_FIELD_AT(Mlx5Queue, remote_address, 80);
FARPUT_FIELD_AT(Mlx5Queue, remote_key, 88);
FARPUT_FIELD_AT(Mlx5Queue, verdict, 96);
FARPUT_FIELD_AT(Mlx5Queue, constant_padding, 104);
FARPUT_FIELD_AT(Mlx5Queue, reserved, 128);
FARPUT_FIELD_AT(Mlx5Queue, reserved_padding, 136);
FARPUT_FIELD_AT(Mlx5Queue, published, 256);
FARPUT_FIELD_AT(Mlx5Queue, doorbells, 264);
FARPUT_FIELD_AT(Mlx5Queue, fences_obeyed, 272);
FARPUT_FIELD_AT(Mlx5Queue, published_padding, 280);
FARPUT_FIELD_AT(Mlx5Queue, completed, 384);
FARPUT_FIELD_AT(Mlx5Queue, broken, 392);
FARPUT_FIELD_AT(Mlx5Queue, acknowledged_lost, 400);
FARPUT_FIELD_AT(Mlx5Queue, completed_padding, 408);

struct CopyArguments {
    u64 to;
    u64 from;
    u64 bytes;
    u64 peer;
};
static_assert(sizeof(CopyArguments) == 32);
FARPUT_FIELD_AT(CopyArguments, to, 0);
FARPUT_FIELD_AT(CopyArguments, from, 8);
FARPUT_FIELD_AT(CopyArguments, bytes, 16);
FARPUT_FIELD_AT(CopyArguments, peer, 24);

struct StridedArguments {
    u64 to;
    u64 from;
    u64 to_stride;
    u64 from_stride;
    u64 count;
    u64 peer;
};
static_assert(sizeof(StridedArguments) == 48);
FARPUT_FIELD_AT(StridedArguments, to, 0);
FARPUT_FIELD_AT(StridedArguments, from, 8);
FARPUT_FIELD_AT(StridedArguments, to_stride, 16);
FARPUT_FIELD_AT(StridedArguments, from_stride, 24);
FARPUT_FIELD_AT(StridedArguments, count, 32);
FARPUT_FIELD_AT(StridedArguments, peer, 40);

struct SignalArguments {
    CopyArguments put;
    u64 signal;
    u64 op;
    u64 value;
};
static_assert(sizeof(SignalArguments) == 56);
FARPUT_FIELD_AT(SignalArguments, put, 0);
FARPUT_FIELD_AT(SignalArguments, signal, 32);
FARPUT_FIELD_AT(SignalArguments, op, 40);
FARPUT_FIELD_AT(SignalArguments, value, 48);

struct AtomicArguments {
    u64 old;
    u64 on;
    u64 op;
    u64 bytes;
    u64 operand;
    u64 comparand;
    u64 peer;
};
static_assert(sizeof(AtomicArguments) == 56);
FARPUT_FIELD_AT(AtomicArguments, old, 0);
FARPUT_FIELD_AT(AtomicArguments, on, 8);
FARPUT_FIELD_AT(AtomicArguments, op, 16);
FARPUT_FIELD_AT(AtomicArguments, bytes, 24);
FARPUT_FIELD_AT(AtomicArguments, operand, 32);
FARPUT_FIELD_AT(AtomicArguments, comparand, 40);
FARPUT_FIELD_AT(AtomicArguments, peer, 48);

struct WaitArguments {
    u64 variables;
    u64 count;
    u64 compare;
    u64 value;
};
static_assert(sizeof(WaitArguments) == 32);
FARPUT_FIELD_AT(WaitArguments, variables, 0);
FARPUT_FIELD_AT(WaitArguments, count, 8);
FARPUT_FIELD_AT(WaitArguments, compare, 16);
FARPUT_FIELD_AT(WaitArguments, value, 24);

struct MeetingArguments {
    Members team;
    u64 quiets;
};
static_assert(sizeof(MeetingArguments) == 56);
FARPUT_FIELD_AT(MeetingArguments, team, 0);
FARPUT_FIELD_AT(MeetingArguments, quiets, 48);

struct TeamArguments {
    Members team;
    u64 stages;
    u64 collective;
    u64 element;
    u64 reduction;
    u64 to;
    u64 from;
    u64 bytes;
    u64 root;
};
static_assert(sizeof(TeamArguments) == 112);
FARPUT_FIELD_AT(TeamArguments, team, 0);
FARPUT_FIELD_AT(TeamArguments, stages, 48);
FARPUT_FIELD_AT(TeamArguments, collective, 56);
FARPUT_FIELD_AT(TeamArguments, element, 64);
FARPUT_FIELD_AT(TeamArguments, reduction, 72);
FARPUT_FIELD_AT(TeamArguments, to, 80);
FARPUT_FIELD_AT(TeamArguments, from, 88);
FARPUT_FIELD_AT(TeamArguments, bytes, 96);
FARPUT_FIELD_AT(TeamArguments, root, 104);

struct CommunicatorHandle {
    u64 version;
    u64 report;
    u64 rank;
    u64 size;
    u64 routes;
    u64 state;
    u64 timeout_ns;
    u64 heap;
    u64 heap_bytes;
    u64 stripes;
    u64 slot_bytes;
    u64 step_bytes;
    u64 least_rounds;
    u64 packet_bytes;
    u64 packets_at;
    u64 slots_at;
    u64 device_outbox;
    u64 host_outbox;
    u64 has_mapped_peers;
    u64 is_on_one_gpu;
};
static_assert(sizeof(CommunicatorHandle) == 160);
FARPUT_FIELD_AT(CommunicatorHandle, version, 0);
FARPUT_FIELD_AT(CommunicatorHandle, report, 8);
FARPUT_FIELD_AT(CommunicatorHandle, rank, 16);
FARPUT_FIELD_AT(CommunicatorHandle, size, 24);
FARPUT_FIELD_AT(CommunicatorHandle, routes, 32);
FARPUT_FIELD_AT(CommunicatorHandle, state, 40);
FARPUT_FIELD_AT(CommunicatorHandle, timeout_ns, 48);
FARPUT_FIELD_AT(CommunicatorHandle, heap, 56);
FARPUT_FIELD_AT(CommunicatorHandle, heap_bytes, 64);
FARPUT_FIELD_AT(CommunicatorHandle, stripes, 72);
FARPUT_FIELD_AT(CommunicatorHandle, slot_bytes, 80);
FARPUT_FIELD_AT(CommunicatorHandle, step_bytes, 88);
FARPUT_FIELD_AT(CommunicatorHandle, least_rounds, 96);
FARPUT_FIELD_AT(CommunicatorHandle, packet_bytes, 104);
FARPUT_FIELD_AT(CommunicatorHandle, packets_at, 112);
FARPUT_FIELD_AT(CommunicatorHandle, slots_at, 120);
FARPUT_FIELD_AT(CommunicatorHandle, device_outbox, 128);
FARPUT_FIELD_AT(CommunicatorHandle, host_outbox, 136);
FARPUT_FIELD_AT(CommunicatorHandle, has_mapped_peers, 144);
FARPUT_FIELD_AT(CommunicatorHandle, is_on_one_gpu, 152);

struct MemberRoute {
    u64 send;
    u64 receive;
    u64 outbox;
    u64 heap;
};
static_assert(sizeof(MemberRoute) == 32);
FARPUT_FIELD_AT(MemberRoute, send, 0);
FARPUT_FIELD_AT(MemberRoute, receive, 8);
FARPUT_FIELD_AT(MemberRoute, outbox, 16);
FARPUT_FIELD_AT(MemberRoute, heap, 24);

struct Mailbox {
    u64 headers[8];
    u64 sender_failure;
    u64 padding[7];
};
static_assert(sizeof(Mailbox) == 128);
FARPUT_FIELD_AT(Mailbox, headers, 0);
FARPUT_FIELD_AT(Mailbox, sender_failure, 64);
FARPUT_FIELD_AT(Mailbox, padding, 72);

struct StripeFlags {
    u64 steps[2];
    u64 padding[6];
};
static_assert(sizeof(StripeFlags) == 64);
FARPUT_FIELD_AT(StripeFlags, steps, 0);
FARPUT_FIELD_AT(StripeFlags, padding, 16);

struct CommunicatorState {
    u64 has_failure;
    u64 last_looks[4];
    u64 padding[11];
    u64 handle[32];
    u64 barriers[16];
    u64 packet_tickets[16];
    u64 tickets[128];
};
static_assert(sizeof(CommunicatorState) == 1664);
FARPUT_FIELD_AT(CommunicatorState, has_failure, 0);
FARPUT_FIELD_AT(CommunicatorState, last_looks, 8);
FARPUT_FIELD_AT(CommunicatorState, padding, 40);
FARPUT_FIELD_AT(CommunicatorState, handle, 128);
FARPUT_FIELD_AT(CommunicatorState, barriers, 384);
FARPUT_FIELD_AT(CommunicatorState, packet_tickets, 512);
FARPUT_FIELD_AT(CommunicatorState, tickets, 640);

struct CommunicatorReport {
    u64 failure;
    u64 gone[128];
    u64 waiting;
};
static_assert(sizeof(CommunicatorReport) == 1040);
FARPUT_FIELD_AT(CommunicatorReport, failure, 0);
FARPUT_FIELD_AT(CommunicatorReport, gone, 8);
FARPUT_FIELD_AT(CommunicatorReport, waiting, 1032);

struct CollectiveCall {
    u64 collective;
    u64 element;
    u64 reduction;
    u64 to;
    u64 from;
    u64 bytes;
    u64 longest;
    u64 root;
    u64 destination;
    u64 receive_bytes;
    u64 shift;
    u64 depth;
    u64 overlaps;
};
static_assert(sizeof(CollectiveCall) == 104);
FARPUT_FIELD_AT(CollectiveCall, collective, 0);
FARPUT_FIELD_AT(CollectiveCall, element, 8);
FARPUT_FIELD_AT(CollectiveCall, reduction, 16);
FARPUT_FIELD_AT(CollectiveCall, to, 24);
FARPUT_FIELD_AT(CollectiveCall, from, 32);
FARPUT_FIELD_AT(CollectiveCall, bytes, 40);
FARPUT_FIELD_AT(CollectiveCall, longest, 48);
FARPUT_FIELD_AT(CollectiveCall, root, 56);
FARPUT_FIELD_AT(CollectiveCall, destination, 64);
FARPUT_FIELD_AT(CollectiveCall, receive_bytes, 72);
FARPUT_FIELD_AT(CollectiveCall, shift, 80);
FARPUT_FIELD_AT(CollectiveCall, depth, 88);
FARPUT_FIELD_AT(CollectiveCall, overlaps, 96);

struct CollectiveArguments {
    CommunicatorHandle handle;
    CollectiveCall call;
};
static_assert(sizeof(CollectiveArguments) == 264);
FARPUT_FIELD_AT(CollectiveArguments, handle, 0);
FARPUT_FIELD_AT(CollectiveArguments, call, 160);

struct UnevenEnds {
    u64 sent[128];
    u64 received[128];
};
static_assert(sizeof(UnevenEnds) == 2048);
FARPUT_FIELD_AT(UnevenEnds, sent, 0);
FARPUT_FIELD_AT(UnevenEnds, received, 1024);

struct Fold {
    u64 element;
    u64 reduction;
    u64 source_count;
    u64 target_count;
    u64 sources[128];
    u64 targets[128];
};
static_assert(sizeof(Fold) == 2080);
FARPUT_FIELD_AT(Fold, element, 0);
FARPUT_FIELD_AT(Fold, reduction, 8);
FARPUT_FIELD_AT(Fold, source_count, 16);
FARPUT_FIELD_AT(Fold, target_count, 24);
FARPUT_FIELD_AT(Fold, sources, 32);
FARPUT_FIELD_AT(Fold, targets, 1056);

} // namespace detail
} // namespace farput

#undef FARPUT_FIELD_AT
