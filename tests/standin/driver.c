/* A stand-in for libnvidia-ml.so.1 and libcuda.so.1, for hosts without GPUs.
 *
 *     cc -shared -fPIC -o libnvidia-ml.so.1 driver.c -ldl
 *
 * Every call reads the file `host` beside the library, so a test can change the machine under a
 * running program. Its lines are:
 *
 *     driver ERROR INIT_MS HANDLE_MS
 *     gpu UUID MINOR TOTAL_MIB UNOWNED_MIB ERROR CUDA_ERROR COMPUTE_MODE MIG PARENT_ROW NAME
 *     proc ROW PID MIB KINDS      any of C (compute), G (graphics) and M (MPS client)
 *     numa ROW NODE               optional, 0 by default
 *     link ROW ROW LEVEL NVLINKS  optional: the PCIe level (10 to 50), and -1 for links to a switch
 *     work ROW KERNELS ENCODER DECODER ERROR BURST_US
 *                                 optional: three rates in percent, an error for all calls about work,
 *                                 and the time of day of a burst that only the samples show. With
 *                                 KERNELS -1, the rate is 90 while over 1 GiB is in use.
 *     persistence 0|1             optional, 1 by default
 *     hang PLACE                  optional: this hangs for as long as the line is there: query (every
 *                                 process list), mps (that list alone), touch, links or work
 *     quirk NAME                  optional, and any number of:
 *         numa_memory             the GPUs are NUMA nodes, as on GH200
 *         no_lists                no process list is supported
 *         empty_lists             every process list is empty
 *         slow_lists              each process list takes 1.1 s
 *         no_mps_list             the list of MPS clients fails
 *         failing_v2              the _v2 memory query and process lists fail
 *         no_samples              the driver keeps no samples of utilisation
 *         lost_samples            the driver answers NotFound even while a card works
 *         zero_samples            an idle card has samples of 0, and not NotFound
 *         empty_samples           an idle card answers with success and no sample
 *         no_encoder              the cards have no encoder
 *         no_fabric               CUDA fails to start with error 802
 *         no_uvm                  CUDA fails to start with error 999
 *         reversed                CUDA numbers the cards backwards, whatever it is told
 *
 * Two more things must lie beside the library. The file `calls` grows by a byte with each call.
 * The folder `contexts` holds a locked file for each CUDA context: like a real one, it is listed
 * by NVML and ends at exec or exit.
 *
 * Switches that build other drivers:
 *
 *     -DBEFORE_R510       no _v3 process lists and no _v2 memory query
 *     -DBEFORE_R460       as above, and only the unversioned process lists
 *     -DSTUB_CUDA         the toolkit's stub, whose cuInit fails
 *     -DINCOMPLETE_CUDA   a libcuda that cannot make contexts, for lack of the symbols
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#ifdef BEFORE_R460
#define BEFORE_R510
#endif

enum { OK, INVALID = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, UNKNOWN = 999 };
enum { CU_NO_DEVICE = 100, CU_INVALID_DEVICE, CU_STUB = 34, CU_UNAVAILABLE = 46, CU_NOT_READY = 802 };
enum { PROHIBITED = 2, EXCLUSIVE_PROCESS, MAX = 256, CONTEXT_MIB = 261, RESERVED_MIB = 480 };
typedef unsigned long long u64;
#define MIB(n) ((u64)(n) << 20)

/* Whole GPUs come first, in PCI order; MIG slices follow and name their parent's row. */
struct gpu { char uuid[96], name[96]; int minor, total, unowned, error, cuda_error, mode, mig, parent; };
struct proc { int row, pid, mib; char kinds[8]; };
struct link { int a, b, level, nvlinks; };
struct work { int kernels, encoder, decoder, error; u64 burst_us; };
static __thread struct {
    int error, init_ms, handle_ms, persistence, gpus, procs, links, numa[MAX];
    char hang[8], quirks[256];
    struct gpu gpu[MAX];
    struct proc proc[MAX];
    struct link link[MAX];
    struct work work[MAX];
} host;

static const char *beside_library(const char *name) {
    static __thread char path[4096];
    char library[2048];
    Dl_info info;
    dladdr((void *)beside_library, &info);
    snprintf(library, sizeof library, "%s", info.dli_fname);
    snprintf(path, sizeof path, "%s/%s", dirname(library), name);
    return path;
}

static void load_contexts(void) {
    DIR *dir = opendir(beside_library("contexts"));
    for (struct dirent *entry; (entry = readdir(dir));) {
        struct proc p = {.mib = CONTEXT_MIB, .kinds = "C"};
        if (sscanf(entry->d_name, "%d.%d", &p.row, &p.pid) != 2) continue;
        int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (flock(fd, LOCK_SH | LOCK_NB)) host.proc[host.procs++] = p;
        close(fd);
    }
    closedir(dir);
}

static void read_host(void) {
    char line[512];
    FILE *file = fopen(beside_library("host"), "re");
    host.persistence = 1, host.hang[0] = host.quirks[0] = 0;
    for (host.gpus = host.procs = host.links = 0; fgets(line, sizeof line, file);) {
        struct gpu *g = &host.gpu[host.gpus];
        struct proc *p = &host.proc[host.procs];
        struct link *l = &host.link[host.links];
        struct work w;
        int row, node;
        if (!strncmp(line, "gpu ", 4)) host.work[host.gpus] = (struct work){.kernels = -1};
        if (sscanf(line, "work %d %d %d %d %d %llu", &row, &w.kernels, &w.encoder, &w.decoder, &w.error, &w.burst_us) == 6)
            host.work[row] = w;
        if (sscanf(line, "numa %d %d", &row, &node) == 2) host.numa[row] = node;
        host.links += sscanf(line, "link %d %d %d %d", &l->a, &l->b, &l->level, &l->nvlinks) == 4;
        sscanf(line, "driver %d %d %d", &host.error, &host.init_ms, &host.handle_ms);
        sscanf(line, "persistence %d", &host.persistence);
        sscanf(line, "hang %7s", host.hang);
        if (!strncmp(line, "quirk ", 6)) strcat(host.quirks, line);
        host.gpus += sscanf(line, "gpu %95s %d %d %d %d %d %d %d %d %95[^\n]", g->uuid, &g->minor, &g->total,
                            &g->unowned, &g->error, &g->cuda_error, &g->mode, &g->mig, &g->parent, g->name) == 10;
        host.procs += sscanf(line, "proc %d %d %d %7s", &p->row, &p->pid, &p->mib, p->kinds) == 4;
    }
    fclose(file);
    load_contexts();
}

static void load(void) {
    int calls = open(beside_library("calls"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (write(calls, ".", 1) < 0) perror("stand-in driver");
    close(calls);
    read_host();
}

static int has_quirk(const char *name) { return strstr(host.quirks, name) != NULL; }

static int whole_gpus(void) {
    int n = 0;
    while (n < host.gpus && host.gpu[n].parent < 0) n++;
    return n;
}

static void pause_ms(int ms) { sleep(ms / 1000), usleep(ms % 1000 * 1000); }

static void hang_if_asked(const char *place) {
    while (!strcmp(host.hang, place)) pause_ms(50), read_host();
}

/* ---- NVML. A handle is a row number plus one. ---- */

#define DEVICE(handle) \
    load(); \
    int row = (handle) - 1; \
    struct gpu *g = &host.gpu[row]; \
    if (g->error) return g->error

static char opened[MAX];

int nvmlInit_v2(void) {
    load();
    pause_ms(host.init_ms);
    return host.error;
}
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return memset(opened, 0, sizeof opened), OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.178.04"), OK; }
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return snprintf(out, size, "13.580.178.04"), OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = 13000, OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return *out = 13000, OK; }
int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/cmdline", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC), length = read(fd, out, size - 1);
    close(fd);
    return length > 0 ? out[length] = 0, OK : NOT_FOUND;
}
int nvmlDeviceGetCount_v2(unsigned *out) { return load(), *out = whole_gpus(), OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) {
    DEVICE(index + 1);
    if (row >= whole_gpus()) return INVALID;
    if (!opened[row]) pause_ms(host.handle_ms);
    opened[row] = 1;
    return *out = row + 1, OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *out) {
    load();
    for (int row = 0; row < host.gpus; row++) {
        if (host.gpu[row].error && host.gpu[row].error != NO_PERMISSION) return host.gpu[row].error;
        if (!strcmp(host.gpu[row].uuid, uuid)) return *out = row + 1, host.gpu[row].error;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(long h, unsigned *out) { DEVICE(h); return *out = row, OK; }
int nvmlDeviceGetUUID(long h, char *out, unsigned size) { DEVICE(h); return snprintf(out, size, "%s", g->uuid), OK; }
int nvmlDeviceGetName(long h, char *out, unsigned size) { DEVICE(h); return snprintf(out, size, "%s", g->name), OK; }
int nvmlDeviceGetMinorNumber(long h, unsigned *out) { DEVICE(h); return *out = g->minor, g->minor < 0 ? NOT_SUPPORTED : OK; }
int nvmlDeviceGetComputeMode(long h, unsigned *out) { DEVICE(h); return *out = g->mode, OK; }
int nvmlDeviceGetPersistenceMode(long h, unsigned *out) { DEVICE(h); return *out = host.persistence, OK; }
int nvmlDeviceGetTemperature(long h, int sensor, unsigned *out) { DEVICE(h); return *out = 41, OK; }
int nvmlDeviceGetPowerUsage(long h, unsigned *out) { DEVICE(h); return *out = 70000, OK; }
int nvmlDeviceIsMigDeviceHandle(long h, unsigned *out) { DEVICE(h); return *out = g->parent >= 0, OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long h, long *out) { DEVICE(h); return *out = g->parent + 1, OK; }
int nvmlDeviceGetMaxMigDeviceCount(long h, unsigned *out) { DEVICE(h); return *out = g->mig ? 7 : 0, OK; }
int nvmlDeviceGetGpuInstanceId(long h, unsigned *out) { DEVICE(h); return *out = row, OK; }
int nvmlDeviceGetComputeInstanceId(long h, unsigned *out) { DEVICE(h); return *out = 0, OK; }
int nvmlDeviceGetNumaNodeId(long h, unsigned *out) { DEVICE(h); return *out = 2, has_quirk("numa_memory") ? OK : NOT_SUPPORTED; }

int nvmlDeviceGetMigMode(long h, unsigned *current, unsigned *pending) {
    DEVICE(h);
    return *current = *pending = g->mig, g->mig ? OK : NOT_SUPPORTED;
}

/* Slices sit in every other slot: real hosts have gaps. */
int nvmlDeviceGetMigDeviceHandleByIndex(long h, unsigned slot, long *out) {
    DEVICE(h);
    for (int slice = 0, at = 0; slice < host.gpus; slice++) {
        if (host.gpu[slice].parent != row) continue;
        if (at == (int)slot) return *out = slice + 1, OK;
        at += 2;
    }
    return NOT_FOUND;
}

struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(long h, struct pci *out) {
    DEVICE(h);
    *out = (struct pci){.bus = 0x10 + row};
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus);
    return OK;
}

static struct link link_between(int a, int b) {
    hang_if_asked("links");
    for (struct link *l = host.link; l < host.link + host.links; l++)
        if (l->a + l->b == a + b && (l->a == a || l->a == b)) return *l;
    return (struct link){a, b, 50, 0};
}
enum { NO_LINK = -1, SWITCH = 200 };
static int far_end(int row, int nth) {
    for (int other = 0; other < host.gpus; other++) {
        int nvlinks = link_between(row, other).nvlinks;
        if (nvlinks < 0) return SWITCH;
        if ((nth -= nvlinks) < 0) return other;
    }
    return NO_LINK;
}
int nvmlDeviceGetTopologyCommonAncestor(long h, long other, unsigned *out) { DEVICE(h); return *out = link_between(row, other - 1).level, OK; }
int nvmlDeviceGetP2PStatus(long h, long other, int kind, unsigned *out) { DEVICE(h); return *out = link_between(row, other - 1).nvlinks ? 0 : 5, OK; }
int nvmlDeviceGetNvLinkState(long h, unsigned nth, unsigned *out) { DEVICE(h); return *out = 1, far_end(row, nth) == NO_LINK ? NOT_SUPPORTED : OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(long h, unsigned nth, struct pci *out) { DEVICE(h); return *out = (struct pci){.bus = 0x10 + far_end(row, nth)}, OK; }
int nvmlDeviceGetMemoryAffinity(long h, unsigned size, unsigned long *nodes, unsigned scope) {
    DEVICE(h);
    return memset(nodes, 0, size * sizeof *nodes), nodes[0] = 1UL << host.numa[row], OK;
}

static u64 used_bytes(int row) {
    u64 mib = host.gpu[row].unowned;
    for (int i = 0; i < host.procs; i++) mib += host.proc[i].row == row ? host.proc[i].mib : 0;
    return MIB(mib);
}
int nvmlDeviceGetMemoryInfo(long h, u64 out[3]) {
    DEVICE(h);
    if (g->mig || g->total < 0) return g->mig ? NO_PERMISSION : NOT_SUPPORTED;
    return out[0] = MIB(g->total), out[2] = used_bytes(row) + MIB(RESERVED_MIB), out[1] = out[0] - out[2], OK;
}
#ifndef BEFORE_R510
int nvmlDeviceGetMemoryInfo_v2(long h, u64 out[5]) {
    u64 v1[3];
    int code = nvmlDeviceGetMemoryInfo(h, v1);
    if (has_quirk("failing_v2")) return UNKNOWN;
    if (!code) out[1] = v1[0], out[2] = MIB(RESERVED_MIB), out[3] = v1[1], out[4] = v1[2] - out[2];
    return code;
}
#endif

enum { KERNEL_SAMPLES = 1, ENCODER_SAMPLES = 3, DECODER_SAMPLES, UNSIGNED_INT = 1, PERIOD_US = 167000 };

static int rate(long h, int kind, unsigned *out) {
    DEVICE(h);
    hang_if_asked("work");
    struct work *w = &host.work[row];
    if (g->mig || g->parent >= 0 || (kind == ENCODER_SAMPLES && has_quirk("no_encoder"))) return NOT_SUPPORTED;
    int kernels = w->kernels >= 0 ? w->kernels : used_bytes(row) > MIB(1024) ? 90 : 0;
    return *out = kind == ENCODER_SAMPLES ? w->encoder : kind == DECODER_SAMPLES ? w->decoder : kernels, w->error;
}
int nvmlDeviceGetUtilizationRates(long h, unsigned out[2]) { return out[1] = 0, rate(h, KERNEL_SAMPLES, out); }
int nvmlDeviceGetEncoderUtilization(long h, unsigned *out, unsigned *period) { return *period = PERIOD_US, rate(h, ENCODER_SAMPLES, out); }
int nvmlDeviceGetDecoderUtilization(long h, unsigned *out, unsigned *period) { return *period = PERIOD_US, rate(h, DECODER_SAMPLES, out); }

/* The newest comes first, as their order is not documented. The value is a union, and its other half is garbage. */
struct sample { u64 us; unsigned value, garbage; };
int nvmlDeviceGetSamples(long h, int kind, u64 last_seen, int *type, unsigned *count, struct sample *out) {
    unsigned present, found = 0, room = out ? *count : 0;
    int code = rate(h, kind, &present);
    if (code || has_quirk("no_samples")) return code ? code : NOT_SUPPORTED;
    if (has_quirk("lost_samples")) return NOT_FOUND;
    if (out && !room) return INVALID;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct sample all[] = {{present || has_quirk("zero_samples") ? now.tv_sec * 1000000ULL + now.tv_nsec / 1000 : 0, present, ~0u},
                           {kind == KERNEL_SAMPLES ? host.work[h - 1].burst_us : 0, 60, ~0u}};
    for (struct sample *s = all; s < all + 2; s++)
        if (s->us > last_seen && found++ < room) out[found - 1] = *s;
    *type = UNSIGNED_INT, *count = out && found > room ? room : found;
    return found || has_quirk("empty_samples") ? OK : NOT_FOUND;
}

#ifdef BEFORE_R460
struct process_info { unsigned pid; u64 bytes; };
#else
struct process_info { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
#endif

static int processes(long h, char kind, const char *version, unsigned *count, struct process_info *out) {
    DEVICE(h);
    hang_if_asked("query");
    if (kind == 'M') hang_if_asked("mps");
    if (g->mig) return NO_PERMISSION;
    if (has_quirk("slow_lists")) pause_ms(1100);
    if (has_quirk("no_lists")) return NOT_SUPPORTED;
    if (has_quirk("empty_lists")) return *count = 0, OK;
    if (has_quirk("no_mps_list") && kind == 'M') return UNKNOWN;
    if (has_quirk("failing_v2") && strstr(version, "_v2")) return UNKNOWN;
    unsigned room = *count;
    *count = 0;
    for (struct proc *p = host.proc; p < host.proc + host.procs; p++) {
        if (p->row != row || !strchr(p->kinds, kind)) continue;
        if (*count < room) {
            memset(&out[*count], 0xff, sizeof *out); /* All ones: in no MIG instance. */
            out[*count].pid = p->pid, out[*count].bytes = MIB(p->mib);
        }
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}
#define LIST(name, kind) \
    int name(long h, unsigned *count, struct process_info *out) { return processes(h, kind, #name, count, out); }
#define LISTS(version) \
    LIST(nvmlDeviceGetComputeRunningProcesses##version, 'C') \
    LIST(nvmlDeviceGetGraphicsRunningProcesses##version, 'G') \
    LIST(nvmlDeviceGetMPSComputeRunningProcesses##version, 'M')
#ifdef BEFORE_R460
LISTS()
#else
LISTS(_v2)
#endif
#ifndef BEFORE_R510
LISTS(_v3)
#endif

/* ---- CUDA driver API. A device is a row; a context is its file's descriptor plus one. ---- */

/* The real CUDA may be called from several threads at once, and here the calls share `host` and `visible`. */
static pthread_mutex_t cuda_mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock_cuda(int *unused) { pthread_mutex_unlock(&cuda_mutex); }
#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock_cuda))) int locked = pthread_mutex_lock(&cuda_mutex)

static int visible[MAX], visible_count;
static long current;

/* CUDA's name for a GPU has a prefix even where NVML's has none, as on Jetson. */
static const char *cuda_name(int row) {
    static char name[104];
    const char *uuid = host.gpu[row].uuid;
    return snprintf(name, sizeof name, "%s%s", uuid[3] == '-' ? "" : "GPU-", uuid), name;
}

int cuInit(unsigned flags) {
#ifdef STUB_CUDA
    return CU_STUB;
#endif
    LOCK_UNTIL_RETURN;
    load();
    if (has_quirk("no_fabric")) return CU_NOT_READY;
    if (has_quirk("no_uvm")) return UNKNOWN;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    for (visible_count = 0; !mask && visible_count < whole_gpus(); visible_count++) visible[visible_count] = visible_count;
    char *rest = strdup(mask ? mask : "");
    for (char *entry, *end; (entry = strsep(&rest, ",")) && *entry;) {
        int row = strtol(entry, &end, 10);
        if (end == entry)
            for (row = host.gpus - 1; row >= 0 && strncmp(cuda_name(row), entry, strlen(entry));) row--;
        else if (has_quirk("reversed")) row = whole_gpus() - 1 - row;
        if (row < 0 || row >= host.gpus) break;
        visible[visible_count++] = row;
    }
    return visible_count ? OK : CU_NO_DEVICE;
}
int cuDriverGetVersion(int *out) { return *out = 13000, OK; }
int cuDeviceGetCount(int *out) {
    LOCK_UNTIL_RETURN;
    return *out = visible_count, OK;
}
int cuDeviceGet(int *out, int ordinal) {
    LOCK_UNTIL_RETURN;
    return ordinal < visible_count ? *out = visible[ordinal], OK : CU_INVALID_DEVICE;
}
int cuDeviceGetAttribute(int *out, int attribute, int row) { return *out = 0, OK; }
int cuDeviceGetUuid(unsigned char out[16], int row) {
    LOCK_UNTIL_RETURN;
    load();
    const char *hex = cuda_name(row) + 4;
    for (int i = 0; i < 16; i++, hex += 2) sscanf(hex += *hex == '-', "%2hhx", &out[i]);
    return OK;
}
int cuDeviceGetUuid_v2(unsigned char out[16], int row) { return cuDeviceGetUuid(out, row); }

#ifndef INCOMPLETE_CUDA
static int primary[MAX];

int cuCtxCreate_v2(long *out, unsigned flags, int row) {
    LOCK_UNTIL_RETURN;
    load();
    hang_if_asked("touch");
    struct gpu *g = &host.gpu[row];
    if (g->cuda_error || g->mode == PROHIBITED) return g->cuda_error ? g->cuda_error : CU_UNAVAILABLE;
    for (int i = 0; i < host.procs; i++)
        if (g->mode == EXCLUSIVE_PROCESS && host.proc[i].row == row) return CU_UNAVAILABLE;
    char name[64];
    snprintf(name, sizeof name, "contexts/%d.%d", row, getpid());
    int fd = open(beside_library(name), O_RDONLY | O_CREAT | O_CLOEXEC, 0644);
    flock(fd, LOCK_EX);
    return *out = current = fd + 1, OK;
}
int cuCtxCreate_v3(long *out, void *params, int count, unsigned flags, int row) { return cuCtxCreate_v2(out, flags, row); }
int cuCtxCreate_v4(long *out, void *params, unsigned flags, int row) { return cuCtxCreate_v2(out, flags, row); }
int cuCtxDestroy_v2(long context) { return close(context - 1), OK; }
int cuDevicePrimaryCtxRetain(long *out, int row) {
    int code = primary[row] ? OK : cuCtxCreate_v2(out, 0, row);
    if (!code) *out = primary[row] = primary[row] ? primary[row] : *out;
    return code;
}
int cuDevicePrimaryCtxRelease_v2(int row) {
    if (primary[row]) cuCtxDestroy_v2(primary[row]);
    return primary[row] = 0, OK;
}
int cuDevicePrimaryCtxReset_v2(int row) { return cuDevicePrimaryCtxRelease_v2(row); }
#endif
int cuCtxPushCurrent_v2(long context) { return current = context, OK; }
int cuCtxPopCurrent_v2(long *out) { return *(out ? out : &current) = current, current = 0, OK; }
int cuDevicePrimaryCtxSetFlags_v2(int row, unsigned flags) { return OK; }
int cuCtxGetCurrent(long *out) { return *out = current, OK; }
int cuCtxSetCurrent(long context) { return current = context, OK; }
int cuCtxSetLimit(int limit, size_t value) { return OK; }
int cuCtxSynchronize(void) { return OK; }
int cuGetErrorName(int code, const char **out) { return *out = "CUDA_ERROR_STANDIN", OK; }
int cuGetErrorString(int code, const char **out) { return *out = "stand-in error", OK; }
