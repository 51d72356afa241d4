// A CUDA driver whose two "GPUs" are host memory, so that cuda-bindings and all above it run for real without one.
// It is as strict as the real one about each thread's context, and no copy happens before its stream is waited for.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 46, INVALID_CONTEXT = 201, MAP_FAILED_ = 205, ECC_UNCORRECTABLE = 214 };
#define VRAM_BYTES (1 << 30)
#define MAPPINGS 8

typedef struct { size_t pid, fd, size, gpu; char unused[31], last; } Handle;  // 64 bytes
typedef struct { char *to; const char *from; size_t size; } Copy;             // with no `from`, a fill with zeros
typedef struct { char *address; Handle handle; } Mapping;                     // with no address, free

static __thread size_t context;  // the GPU's own number, plus 1
static Mapping mappings[MAPPINGS];
static int allocated;  // a GPU has room for one pool of each process
static Copy queue[1 << 16];
static size_t queued;

static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; }
static int gpu_of(int device) { return visible()[2 * device] - '0'; }

// The mapping that holds these bytes, or with no address a free one.
static Mapping *find(const char *address, size_t size) {
    for (Mapping *each = mappings; each < mappings + MAPPINGS; each++)
        if (address ? each->address <= address && address + size <= each->address + each->handle.size : !each->address)
            return each;
    return 0;
}

static int enqueue(char *to, const char *from, size_t size, const char *on_gpu) {
    Mapping *pool = find(on_gpu, size);
    if (!pool) return INVALID_VALUE;
    if (context != pool->handle.gpu) return INVALID_CONTEXT;
    queue[queued++] = (Copy){to, from, size};
    return OK;
}

static int map(char **address, Handle handle, int fd) {
    *address = mmap(0, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return *address == MAP_FAILED ? MAP_FAILED_ : (*find(0, 0) = (Mapping){*address, handle}, OK);
}

static int unmap(char *address) {
    Mapping *pool = find(address, 1);
    return pool ? munmap(address, pool->handle.size), *pool = (Mapping){0}, OK : INVALID_VALUE;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
int cuDeviceGetCount(int *count) { return *count = (strlen(visible()) + 1) / 2, OK; }
int cuDeviceGet(int *device, int number) { return *device = number, OK; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 0xa0 + gpu_of(device), 16), uuid[1] = 0, OK; }
int cuDeviceGetAttribute(int *mode, int attribute, int device) { return *mode = getenv("EXCLUSIVE_GPU") ? 3 : 0, OK; }
int cuCtxSetCurrent(size_t chosen) { return context = chosen, OK; }

int cuDevicePrimaryCtxRetain(size_t *made, int device) {
    return getenv("EXCLUSIVE_GPU") ? DEVICE_UNAVAILABLE : (*made = gpu_of(device) + 1, OK);
}

int cuMemAlloc(char **address, size_t size) {
    if (!context) return INVALID_CONTEXT;
    if (!size) return INVALID_VALUE;
    if (allocated || size > VRAM_BYTES) return OUT_OF_MEMORY;
    Handle handle = {getpid(), memfd_create("vram", MFD_CLOEXEC), size, context, .last = 1};
    if (ftruncate(handle.fd, size) || map(address, handle, handle.fd)) return OUT_OF_MEMORY;
    return memset(*address, 0xff, size), allocated = 1, OK;
}

int cuMemFree(char *address) {
    Mapping *pool = find(address, 1);
    return pool ? close(pool->handle.fd), allocated = 0, unmap(address) : INVALID_VALUE;
}

int cuIpcGetMemHandle(Handle *shared, char *address) {
    Mapping *pool = find(address, 1);
    return pool ? *shared = pool->handle, OK : INVALID_VALUE;
}

int cuIpcOpenMemHandle(char **address, Handle shared, unsigned flags) {
    if (context != shared.gpu) return INVALID_CONTEXT;  // the two GPUs have no peer access
    if (flags != 1 || !shared.last) return INVALID_VALUE;
    char path[64];
    sprintf(path, "/proc/%zu/fd/%zu", shared.pid, shared.fd);
    int fd = open(path, O_RDWR), status = map(address, shared, fd);
    return close(fd), status;
}

int cuIpcCloseMemHandle(char *address) { return context ? unmap(address) : INVALID_CONTEXT; }

int cuMemHostRegister(void *address, size_t size, unsigned flags) { return context ? OK : INVALID_CONTEXT; }
int cuMemHostUnregister(void *address) { return context ? OK : INVALID_CONTEXT; }
int cuMemsetD8(char *to, unsigned char byte, size_t size) { return byte ? INVALID_VALUE : enqueue(to, 0, size, to); }
int cuMemcpyDtoHAsync(char *to, char *from, size_t size, void *stream) { return enqueue(to, from, size, from); }

int cuMemcpyHtoDAsync(char *to, char *from, size_t size, void *stream) {
    return getenv("FAULTY_GPU") ? ECC_UNCORRECTABLE : enqueue(to, from, size, to);
}

int cuStreamSynchronize(void *stream) {
    for (Copy *copy = queue; copy < queue + queued; copy++)
        copy->from ? memcpy(copy->to, copy->from, copy->size) : memset(copy->to, 0, copy->size);
    return queued = 0, OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *found) {
    Dl_info self;
    dladdr(visible, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    return OK;
}
