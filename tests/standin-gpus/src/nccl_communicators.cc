// Making, splitting and ending communicators. All of it blocks the host: ncclConfig_t is ignored.

#include <unistd.h>

#include <cstdio>

#include "clock.h"
#include "machine.h"
#include "nccl_groups.h"

constexpr useconds_t DESTROY_POLL_US = 10'000;

// An ncclUniqueId. It holds the name of the communicator's file.
struct UniqueId {
  char file_name[128];
};

// ---- Making

API int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->file_name, sizeof id->file_name, "nccl-%d-%.9f", getpid(), now_s());
  return SUCCESS;
}

static int join_communicator(Communicator** joined, const std::string& file_name, int size, int rank, int device) {
  if (size > MAX_RANKS || rank < 0 || rank >= size) {
    return NCCL_INVALID_ARGUMENT;
  }
  SharedFile file = map_shared_file(file_name, Communicator::file_bytes(size));
  close(file.descriptor);
  auto* comm = new Communicator{file_name, size, rank, device, file.memory};
  comm->self().gpu = context_of(device).user->gpu.load();
  comm->self().pid = getpid();
  *joined = comm;

  return add_wait_to_group([comm] {
    if (!comm->all_members([](Member& member) { return member.pid != 0; })) {
      return comm->is_aborted.load();
    }
    unlink(shared_path(comm->file_name).c_str());  // All have mapped it, so its memory goes with the last of them.
    return true;
  });
}

API int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  return join_communicator(comm, id.file_name, size, rank, current_device);
}

API int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank) {
  return ncclCommInitRank(comm, size, id, rank);
}

API int ncclCommInitRankScalable(Communicator** comm, int size, int rank, int /*id_count*/, UniqueId* ids) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

// All ranks are in this process, as under DataParallel.
API int ncclCommInitAll(Communicator** comms, int size, const int* devices) {
  UniqueId id;
  ncclGetUniqueId(&id);
  ncclGroupStart();
  for (int rank = 0; rank < size; rank++) {
    int device = devices ? devices[rank] : rank;
    join_communicator(&comms[rank], id.file_name, size, rank, device);
  }
  return ncclGroupEnd();
}

// Ranks of one color form a communicator, ordered by key and then by their rank in the parent.
API int ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm) {
  uint64_t split_number = parent->self().splits_begun + 1;
  int turn = split_number % 2;
  parent->self().split_choices[turn] = {color, key};
  parent->self().splits_begun = split_number;

  auto has_chosen = [split_number](Member& member) { return member.splits_begun >= split_number; };
  wait_until([&] { return parent->is_aborted || parent->all_members(has_chosen); });

  *comm = nullptr;
  bool takes_no_part = color < 0;  // NCCL_SPLIT_NOCOLOR
  if (takes_no_part || parent->is_aborted) {
    return SUCCESS;
  }

  int size = 0;
  int rank = 0;
  for (int other = 0; other < parent->size; other++) {
    SplitChoice choice = parent->members()[other].split_choices[turn];
    if (choice.color != color) {
      continue;
    }
    size++;
    if (std::pair(choice.key, other) < std::pair(key, parent->rank)) {
      rank++;
    }
  }
  std::string file_name = parent->file_name + "-" + std::to_string(split_number) + "." + std::to_string(color);
  return join_communicator(comm, file_name, size, rank, parent->device);
}

// ---- Ending

API int ncclCommFinalize(Communicator* comm) {
  return add_wait_to_group([comm] { return comm->launches_completed == comm->launches_issued; });
}

// Releases this rank's kernels. Its peers are not told.
API int ncclCommAbort(Communicator* comm) {
  if (!comm) {
    return SUCCESS;  // As in NCCL. Torch 2.14's watchdog aborts twice.
  }
  comm->is_aborted = true;
  comm->self().has_left = true;
  return ncclCommFinalize(comm);
}

// Whether ncclCommDestroy need not wait for a member: it has left, has died, or is a rank of this same process.
static bool is_out_of_the_way(Member& member) {
  if (member.has_left || member.pid == getpid()) {
    return true;
  }
  return std::ranges::none_of(users_of(member.gpu), [&](GpuUser* user) { return user->pid == member.pid; });
}

// NCCL documents this as collective within a node.
API int ncclCommDestroy(Communicator* comm) {
  if (!comm) {
    return SUCCESS;
  }
  ncclCommFinalize(comm);
  comm->self().has_left = true;
  while (!comm->is_aborted && !comm->all_members(is_out_of_the_way)) {
    usleep(DESTROY_POLL_US);
  }
  return SUCCESS;
}

// ---- Asking

API int ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

API int ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

API int ncclCommCuDevice(Communicator* comm, int* device) {
  *device = comm->device;
  return SUCCESS;
}

// There is never an error: within a node, a peer's death is silent.
API int ncclCommGetAsyncError(Communicator*, int* error) {
  *error = SUCCESS;
  return SUCCESS;
}

API const char* ncclGetLastError(Communicator*) {
  return "";
}

ALWAYS_SUCCEEDS(ncclCommRegister)
ALWAYS_SUCCEEDS(ncclCommDeregister)
