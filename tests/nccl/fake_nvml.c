/* Stands in for libnvidia-ml.so.1: two V100s, of which the first waits in NCCL and the second computes.
   FAKE_NVML chooses what goes wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNSUPPORTED = 3, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15, MISMATCH = 18 };
typedef unsigned long long u64;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } pci_t;
typedef struct { unsigned pid; u64 bytes; unsigned instances[2]; } process_t;

static int is(const char *mode) { return !strcmp(getenv("FAKE_NVML"), mode); }

int nvmlInitWithFlags(unsigned flags) {
    while (is("blocks_at_start")) pause();
    if (is("chatters")) dprintf(1, "WARNING: infoROM is corrupted\n");
    return is("unloaded") ? NO_DRIVER : is("mismatch") ? MISMATCH : OK;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.54.14"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { strcpy(text, "Tesla V100"); return OK; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { sprintf(text, "GPU-%ld", gpu); return OK; }
int nvmlDeviceGetPciInfo_v3(long gpu, pci_t *pci) { sprintf(pci->bus_id, "00000000:%ldB:00.0", gpu); return OK; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = gpu == 1 ? 75000 : 280000; return OK; }
int nvmlDeviceGetClockInfo(long gpu, int kind, unsigned *mhz) { *mhz = 1530; return is("clocks") ? OK : UNSUPPORTED; }
int nvmlDeviceGetEnforcedPowerLimit(long gpu, unsigned *mw) { *mw = 300000; return OK; }
int nvmlDeviceGetMemoryInfo(long gpu, u64 *bytes) { bytes[0] = 16ULL << 30; bytes[2] = 4ULL << 30; return OK; }

int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) {
    while (gpu == 2 && is("blocks")) pause();
    if (gpu == 2 && is("crashes")) _exit(139);
    rates[0] = 100;
    rates[1] = gpu == 1 ? 0 : 60;
    return is("mig") ? UNSUPPORTED : gpu == 2 && is("lost") ? LOST : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, process_t *processes) {
    *count = 1;
    if (!processes) return TOO_SMALL;
    processes[0].pid = 100 + gpu;
    return OK;
}
