// What the parts of NCCL share. Numbers and signatures are those of nccl.h in NCCL 2.30 and 2.32.
//
// A communicator is a sparse file that its members map. It has a record for each member, and then the buffers that
// data passes through.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <string>

#include "scheduler.h"

constexpr int NCCL_INVALID_ARGUMENT = 4;
constexpr int NCCL_INVALID_USAGE = 5;

constexpr int MAX_RANKS = 16;
constexpr size_t MEMBERS_BYTES = 1 << 20;
constexpr size_t BUFFER_BYTES = 1 << 30;

// ncclDataType_t
enum class DataType { int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16, e4m3, e5m2 };

// ncclRedOp_t, and the one that ncclRedOpCreatePreMulSum hands out.
enum class Reduction { sum, product, maximum, minimum, average, premultiplied_sum };

enum class Operation {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast,
  gather,
  scatter,
  send,
  recv,
};

// The ranks' collectives pair only if these are equal.
struct Signature {
  Operation operation;
  size_t bytes;  // Of one rank's part.
  int root;

  bool operator==(const Signature&) const = default;
};

// One direction between two ranks, for send and recv.
struct Link {
  std::atomic<bool> sender_has_connected;
  std::atomic<bool> receiver_has_connected;
  std::atomic<uint64_t> sent;
  std::atomic<uint64_t> received;
  std::atomic<size_t> message_bytes;
};

struct SplitChoice {
  int color;
  int key;
};

// One rank's record in the shared file. It starts as zeros.
struct Member {
  std::atomic<int> pid;  // Set when it joins.
  std::atomic<int> gpu;
  std::atomic<bool> has_connected;  // For collectives.
  std::atomic<bool> has_left;

  std::atomic<uint64_t> collectives_begun;
  std::atomic<uint64_t> collectives_finished;
  Signature latest_collective;

  std::atomic<uint64_t> splits_begun;
  SplitChoice split_choices[2];  // Used in turn, since a rank can be one split ahead of a peer that reads its choice.

  Link links_to[MAX_RANKS];
};

static_assert(MAX_RANKS * sizeof(Member) <= MEMBERS_BYTES);

// One rank's view of a communicator. An ncclComm_t points to one of these.
struct Communicator {
  std::string file_name;
  int size;
  int rank;
  int device;
  void* file;
  std::atomic<bool> is_aborted{false};
  std::atomic<uint64_t> launches_issued{0};
  std::atomic<uint64_t> launches_completed{0};

  // Each rank has a buffer for each peer, and one more for collectives.
  static size_t file_bytes(int size) {
    return MEMBERS_BYTES + size * (size + 1) * BUFFER_BYTES;
  }

  char* link_buffer(int sender, int receiver) {
    return static_cast<char*>(file) + MEMBERS_BYTES + (sender * (size + 1) + receiver) * BUFFER_BYTES;
  }

  char* collective_buffer(int owner) {
    return link_buffer(owner, size);
  }

  std::span<Member> members() {
    return {static_cast<Member*>(file), static_cast<size_t>(size)};
  }

  Member& self() {
    return members()[rank];
  }

  Link& link(int sender, int receiver) {
    return members()[sender].links_to[receiver];
  }

  template <class Test>
  bool all_members(Test test) {
    return std::ranges::all_of(members(), test);
  }
};

// One collective, send or recv of this rank's.
struct Call {
  Operation operation;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count;
  DataType type;
  Reduction reduction = Reduction::sum;
  int root = 0;
  int peer = 0;

  Communicator* comm = nullptr;
  Stream* stream = nullptr;
  uint64_t position = 0;  // In the communicator or on the link, from 1. It is 0 until the device begins the call.
  bool is_done = false;

  bool is_collective() const {
    return operation != Operation::send && operation != Operation::recv;
  }

  size_t bytes() const {
    constexpr size_t BYTES_BY_TYPE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * BYTES_BY_TYPE[static_cast<int>(type)];
  }
};
