#include "nccl_transport.h"

#include <cstring>
#include <set>

// ---- Reducing

template <class Number>
static Number combine(Reduction reduction, Number left, Number right) {
  switch (reduction) {
    case Reduction::product:
      return left * right;
    case Reduction::maximum:
      return std::max(left, right);
    case Reduction::minimum:
      return std::min(left, right);
    default:  // A premultiplied sum is a plain one here.
      return left + right;
  }
}

// Combines the other ranks' values into the output, which holds rank 0's.
template <class Number>
static void reduce_as(const Call& call, size_t offset) {
  Number* output = static_cast<Number*>(call.output);
  for (int rank = 1; rank < call.comm->size; rank++) {
    const Number* values = reinterpret_cast<Number*>(call.comm->collective_buffer(rank) + offset);
    for (size_t index = 0; index < call.count; index++) {
      output[index] = combine(call.reduction, output[index], values[index]);
    }
  }
  if (call.reduction == Reduction::average) {
    for (size_t index = 0; index < call.count; index++) {
      output[index] /= call.comm->size;
    }
  }
}

static void reduce_buffers(const Call& call, size_t offset) {
  memcpy(call.output, call.comm->collective_buffer(0) + offset, call.bytes());
  switch (call.type) {
    case DataType::int8:
      return reduce_as<int8_t>(call, offset);
    case DataType::uint8:
      return reduce_as<uint8_t>(call, offset);
    case DataType::int32:
      return reduce_as<int32_t>(call, offset);
    case DataType::uint32:
      return reduce_as<uint32_t>(call, offset);
    case DataType::int64:
      return reduce_as<int64_t>(call, offset);
    case DataType::uint64:
      return reduce_as<uint64_t>(call, offset);
    case DataType::float32:
      return reduce_as<float>(call, offset);
    case DataType::float64:
      return reduce_as<double>(call, offset);
    default:  // Floats of 16 bits or fewer keep rank 0's values.
      return;
  }
}

// ---- Collectives. Each rank puts its input in its buffer, waits until all have, and takes its output from theirs.

static bool has_a_part_for_each_rank(Operation operation) {
  return operation == Operation::reduce_scatter || operation == Operation::all_to_all ||
         operation == Operation::scatter;
}

static void publish_input(const Call& call) {
  Communicator& comm = *call.comm;
  bool only_root_gives = call.operation == Operation::broadcast || call.operation == Operation::scatter;
  if (only_root_gives && comm.rank != call.root) {
    return;
  }
  int parts = has_a_part_for_each_rank(call.operation) ? comm.size : 1;
  memcpy(comm.collective_buffer(comm.rank), call.input, parts * call.bytes());
}

static void collect_output(const Call& call) {
  Communicator& comm = *call.comm;
  bool only_root_takes = call.operation == Operation::reduce || call.operation == Operation::gather;
  if (only_root_takes && comm.rank != call.root) {
    return;
  }
  char* output = static_cast<char*>(call.output);
  size_t offset = has_a_part_for_each_rank(call.operation) ? comm.rank * call.bytes() : 0;
  switch (call.operation) {
    case Operation::broadcast:
    case Operation::scatter:
      memcpy(output, comm.collective_buffer(call.root) + offset, call.bytes());
      break;
    case Operation::all_reduce:
    case Operation::reduce:
    case Operation::reduce_scatter:
      reduce_buffers(call, offset);
      break;
    default:  // all_gather, all_to_all and gather
      for (int rank = 0; rank < comm.size; rank++) {
        memcpy(output + rank * call.bytes(), comm.collective_buffer(rank) + offset, call.bytes());
      }
  }
}

static bool advance_collective(Call& call) {
  Communicator& comm = *call.comm;
  Member& self = comm.self();
  Signature signature{call.operation, call.bytes(), call.root};

  if (call.position == 0) {
    auto has_read_previous = [&](Member& member) { return member.collectives_finished >= self.collectives_begun; };
    if (!comm.all_members(has_read_previous)) {
      return false;
    }
    publish_input(call);
    self.latest_collective = signature;
    call.position = ++self.collectives_begun;
  }

  auto is_in_same_call = [&](Member& member) {
    return member.collectives_begun == call.position && member.latest_collective == signature;
  };
  if (!comm.all_members(is_in_same_call)) {
    return false;
  }
  collect_output(call);
  self.collectives_finished++;
  return true;
}

// ---- Send and recv. A link holds one message, and its sender waits until that is taken.

static bool advance_send(Call& call) {
  Communicator& comm = *call.comm;
  Link& link = comm.link(comm.rank, call.peer);
  if (call.position == 0) {
    memcpy(comm.link_buffer(comm.rank, call.peer), call.input, call.bytes());
    link.message_bytes = call.bytes();
    call.position = ++link.sent;
  }
  return link.received >= call.position;
}

static bool advance_recv(Call& call) {
  Communicator& comm = *call.comm;
  Link& link = comm.link(call.peer, comm.rank);
  if (link.sent == link.received || link.message_bytes != call.bytes()) {
    return false;
  }
  memcpy(call.output, comm.link_buffer(call.peer, comm.rank), call.bytes());
  link.received++;
  return true;
}

// ---- A launch

static bool advance_call(Call& call) {
  switch (call.operation) {
    case Operation::send:
      return advance_send(call);
    case Operation::recv:
      return advance_recv(call);
    default:
      return advance_collective(call);
  }
}

// Calls in one lane run in order, and lanes run side by side. Each link is a lane, and all collectives share one.
using Lane = std::pair<Operation, int>;

static Lane lane_of(const Call& call) {
  if (call.is_collective()) {
    return {Operation::all_reduce, 0};
  }
  return {call.operation, call.peer};
}

bool advance_calls(std::vector<Call>& calls) {
  std::set<Lane> blocked_lanes;
  for (Call& call : calls) {
    if (call.is_done || blocked_lanes.contains(lane_of(call))) {
      continue;
    }
    call.is_done = advance_call(call);
    if (!call.is_done) {
      blocked_lanes.insert(lane_of(call));
    }
  }
  return blocked_lanes.empty();
}
