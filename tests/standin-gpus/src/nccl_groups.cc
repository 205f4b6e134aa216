#include "nccl_groups.h"

#include <map>
#include <utility>

#include "faults.h"
#include "nccl_transport.h"

struct Group {
  int depth = 0;
  std::vector<Call> calls;
  std::vector<Condition> waits;
};

static thread_local Group open_group;

// NCCL connects at first use, so a communicator's first collective and a link's first transfer block the host.
// This announces our side, and returns the condition that the other side has come too.
static Condition begin_connecting(const Call& call) {
  Communicator* comm = call.comm;
  if (call.is_collective()) {
    comm->self().has_connected = true;
    auto has_connected = [](Member& member) { return member.has_connected.load(); };
    return [=] { return comm->is_aborted || comm->all_members(has_connected); };
  }
  if (call.operation == Operation::send) {
    Link* link = &comm->link(comm->rank, call.peer);
    link->sender_has_connected = true;
    return [=] { return comm->is_aborted || link->receiver_has_connected; };
  }
  Link* link = &comm->link(call.peer, comm->rank);
  link->receiver_has_connected = true;
  return [=] { return comm->is_aborted || link->sender_has_connected; };
}

// A group's calls on one communicator are one kernel. A communicator's kernels run in order, whatever their streams.
static void enqueue_nccl_kernel(Communicator* comm, std::vector<Call> calls) {
  Stream* stream = calls.front().stream;
  uint64_t earlier_launches = comm->launches_issued++;
  auto try_to_finish = [comm, earlier_launches, calls = std::move(calls)]() mutable {
    if (!comm->is_aborted) {
      bool can_run = comm->launches_completed == earlier_launches && !link_is_dead();
      if (!can_run || !advance_calls(calls)) {
        return false;
      }
    }
    comm->launches_completed++;
    count_nccl_launch();
    return true;
  };
  enqueue(stream, {.load = Load::nccl, .try_to_finish = std::move(try_to_finish)});
}

API int ncclGroupStart() {
  open_group.depth++;
  return SUCCESS;
}

API int ncclGroupEnd() {
  open_group.depth--;
  if (open_group.depth > 0) {
    return SUCCESS;
  }
  Group group = std::exchange(open_group, {});

  std::map<Communicator*, std::vector<Call>> calls_by_comm;
  for (const Call& call : group.calls) {
    group.waits.push_back(begin_connecting(call));
    calls_by_comm[call.comm].push_back(call);
  }
  for (const Condition& condition : group.waits) {
    wait_until(condition);
  }
  for (auto& [comm, calls] : calls_by_comm) {
    enqueue_nccl_kernel(comm, std::move(calls));
  }
  return SUCCESS;
}

int add_call_to_group(const Call& call) {
  ncclGroupStart();
  open_group.calls.push_back(call);
  return ncclGroupEnd();
}

int add_wait_to_group(Condition condition) {
  ncclGroupStart();
  open_group.waits.push_back(std::move(condition));
  return ncclGroupEnd();
}
