// The other calls on a communicator that torch 2.14 to 2.16 link. They fail by name, since the real NCCL would take
// our communicator for one of its own.

#include <cstdio>

#include "api.h"
#include "nccl_types.h"

#define UNSUPPORTED_NCCL_CALL(name)                              \
  API int name() {                                               \
    fputs("standin-gpus: " #name " is not supported\n", stderr); \
    return NCCL_INVALID_USAGE;                                   \
  }

UNSUPPORTED_NCCL_CALL(ncclCommGetUniqueId)
UNSUPPORTED_NCCL_CALL(ncclCommGrow)
UNSUPPORTED_NCCL_CALL(ncclCommMemStats)
UNSUPPORTED_NCCL_CALL(ncclCommResume)
UNSUPPORTED_NCCL_CALL(ncclCommRevoke)
UNSUPPORTED_NCCL_CALL(ncclCommShrink)
UNSUPPORTED_NCCL_CALL(ncclCommSuspend)
UNSUPPORTED_NCCL_CALL(ncclCommWindowDeregister)
UNSUPPORTED_NCCL_CALL(ncclCommWindowRegister)
UNSUPPORTED_NCCL_CALL(ncclDevCommCreate)
UNSUPPORTED_NCCL_CALL(ncclDevCommDestroy)
UNSUPPORTED_NCCL_CALL(ncclPutSignal)
UNSUPPORTED_NCCL_CALL(ncclSignal)
UNSUPPORTED_NCCL_CALL(ncclWaitSignal)
UNSUPPORTED_NCCL_CALL(ncclWinGetUserPtr)

// Torch 2.16's collectives with a configuration of their own. It makes the plain calls by default.
UNSUPPORTED_NCCL_CALL(ncclAllGatherConfig)
UNSUPPORTED_NCCL_CALL(ncclAllReduceConfig)
UNSUPPORTED_NCCL_CALL(ncclAlltoAllConfig)
UNSUPPORTED_NCCL_CALL(ncclBroadcastConfig)
UNSUPPORTED_NCCL_CALL(ncclGatherConfig)
UNSUPPORTED_NCCL_CALL(ncclReduceConfig)
UNSUPPORTED_NCCL_CALL(ncclReduceScatterConfig)
