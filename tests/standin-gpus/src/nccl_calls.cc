// NCCL's collectives, send and recv, as the host calls them.

#include "nccl_groups.h"

static int issue_call(Call call, Communicator* comm, StreamHandle stream) {
  auto is_rank = [comm](int rank) { return rank >= 0 && rank < comm->size; };
  if (call.bytes() * comm->size > BUFFER_BYTES || !is_rank(call.root) || !is_rank(call.peer)) {
    return NCCL_INVALID_ARGUMENT;
  }
  if (call.count == 0) {
    return SUCCESS;
  }
  call.comm = comm;
  call.stream = stream_of(stream, comm->device);
  return add_call_to_group(call);
}

API int ncclAllReduce(const void* input, void* output, size_t count, DataType type, Reduction reduction,
                      Communicator* comm, StreamHandle stream) {
  Call call{.operation = Operation::all_reduce, .input = input, .output = output, .count = count, .type = type};
  call.reduction = reduction;
  return issue_call(call, comm, stream);
}

API int ncclReduce(const void* input, void* output, size_t count, DataType type, Reduction reduction, int root,
                   Communicator* comm, StreamHandle stream) {
  Call call{.operation = Operation::reduce, .input = input, .output = output, .count = count, .type = type};
  call.reduction = reduction;
  call.root = root;
  return issue_call(call, comm, stream);
}

API int ncclReduceScatter(const void* input, void* output, size_t count, DataType type, Reduction reduction,
                          Communicator* comm, StreamHandle stream) {
  Call call{.operation = Operation::reduce_scatter, .input = input, .output = output, .count = count, .type = type};
  call.reduction = reduction;
  return issue_call(call, comm, stream);
}

API int ncclAllGather(const void* input, void* output, size_t count, DataType type, Communicator* comm,
                      StreamHandle stream) {
  Call call{.operation = Operation::all_gather, .input = input, .output = output, .count = count, .type = type};
  return issue_call(call, comm, stream);
}

API int ncclAlltoAll(const void* input, void* output, size_t count, DataType type, Communicator* comm,
                     StreamHandle stream) {
  Call call{.operation = Operation::all_to_all, .input = input, .output = output, .count = count, .type = type};
  return issue_call(call, comm, stream);
}

API int ncclGather(const void* input, void* output, size_t count, DataType type, int root, Communicator* comm,
                   StreamHandle stream) {
  Call call{.operation = Operation::gather, .input = input, .output = output, .count = count, .type = type};
  call.root = root;
  return issue_call(call, comm, stream);
}

API int ncclScatter(const void* input, void* output, size_t count, DataType type, int root, Communicator* comm,
                    StreamHandle stream) {
  Call call{.operation = Operation::scatter, .input = input, .output = output, .count = count, .type = type};
  call.root = root;
  return issue_call(call, comm, stream);
}

API int ncclBroadcast(const void* input, void* output, size_t count, DataType type, int root, Communicator* comm,
                      StreamHandle stream) {
  Call call{.operation = Operation::broadcast, .input = input, .output = output, .count = count, .type = type};
  call.root = root;
  return issue_call(call, comm, stream);
}

API int ncclBcast(void* data, size_t count, DataType type, int root, Communicator* comm, StreamHandle stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

API int ncclSend(const void* input, size_t count, DataType type, int peer, Communicator* comm, StreamHandle stream) {
  Call call{.operation = Operation::send, .input = input, .count = count, .type = type, .peer = peer};
  return issue_call(call, comm, stream);
}

API int ncclRecv(void* output, size_t count, DataType type, int peer, Communicator* comm, StreamHandle stream) {
  Call call{.operation = Operation::recv, .output = output, .count = count, .type = type, .peer = peer};
  return issue_call(call, comm, stream);
}

API int ncclRedOpCreatePreMulSum(Reduction* reduction) {
  *reduction = Reduction::premultiplied_sum;
  return SUCCESS;
}

ALWAYS_SUCCEEDS(ncclRedOpDestroy)
