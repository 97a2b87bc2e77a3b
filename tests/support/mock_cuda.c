/* A CUDA driver with two H100s that runs nothing. It checks each call by the documented rules, and logs it as JSON. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error

enum { DEVICES = 2, DEFAULT_SHARED = 49152, MAX_SHARED = 232448, MAX_PARAMS = 256 };

struct CUctx_st { int device; };
struct CUmod_st { CUcontext context; const unsigned char *image; };
struct CUfunc_st { CUcontext context; char *name; int max_shared, params, param_bytes[MAX_PARAMS]; };

/* The encoding of a tensor map: its arguments, and the flag that real drivers set in the second word. */
struct map {
    uint64_t address, flags, shape[5], strides[4];
    uint16_t box[5];
    uint8_t steps[5], type, rank, interleave, swizzle, promotion, fill;
};

static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static int initialised;
static FILE *journal;

/* Set by tests. */
int mock_capturing, mock_launch_result, mock_unlogged_launches, mock_version = 13000;
void (*mock_before_launch)(void);

void mock_log_to(const char *path) {
    if (journal) fclose(journal);
    journal = fopen(path, "w");
    setlinebuf(journal);
}

/* The memory that is mapped, and for each kernel which of its tensor maps it loads through, as bits in their order.
   The hardware faults on such a map whose base is not mapped. Nothing is checked until a test says. */
static struct { uint64_t start, size; } allocations[MAX_PARAMS];
static struct { char *name; uint64_t maps; } loaders[MAX_PARAMS];
static int allocation_count, loader_count;

void mock_allocate(uint64_t start, uint64_t size) {
    allocations[allocation_count].start = start, allocations[allocation_count++].size = size;
}

void mock_loads_through(const char *name, uint64_t maps) {
    loaders[loader_count].name = strdup(name), loaders[loader_count++].maps = maps;
}

static int bases_are_mapped(CUfunction function, void **params) {
    uint64_t loaded = 0;
    for (int i = 0; i < loader_count; i++)
        if (!strcmp(loaders[i].name, function->name)) loaded = loaders[i].maps;
    for (int i = 0, position = 0; i < function->params; i++) {
        if (function->param_bytes[i] != sizeof(CUtensorMap) || !(loaded >> position++ & 1)) continue;
        int mapped = 0;
        for (int j = 0; j < allocation_count; j++)
            mapped |= ((struct map *)params[i])->address - allocations[j].start < allocations[j].size;
        if (!mapped) return 0;
    }
    return 1;
}

/* A process has one driver, so tests take turns with it. Between them it has the version 0, and denies that it exists. */
void mock_reset(int version) {
    mock_version = version;
    mock_capturing = mock_launch_result = mock_unlogged_launches = initialised = allocation_count = loader_count = 0;
    mock_before_launch = NULL, stack[depth = 0] = NULL;
}

int mock_current_device(void) { return stack[depth] ? stack[depth]->device : -1; }

CUresult cuInit(unsigned flags) {
    REQUIRE(mock_version, NO_DEVICE);
    REQUIRE(!flags, INVALID_VALUE);
    initialised = 1;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    REQUIRE(mock_version, NO_DEVICE);
    *version = mock_version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { *text = "refused by the mock"; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(initialised, NOT_INITIALIZED);
    REQUIRE(0 <= ordinal && ordinal < DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? MAX_SHARED : 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context == &contexts[0] || context == &contexts[1], INVALID_CONTEXT);
    stack[++depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(depth, INVALID_CONTEXT);
    *context = stack[depth--];
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    REQUIRE(stack[depth], INVALID_CONTEXT);
    REQUIRE(!mock_capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!memcmp(image, ELFMAG, SELFMAG), INVALID_IMAGE);
    *module = malloc(sizeof **module);
    **module = (struct CUmod_st){stack[depth], image};
    return CUDA_SUCCESS;
}

/* Like a real driver, this takes the parameters' sizes from the cubin's own records. */
static void read_params(CUfunction function, const unsigned char *at, const unsigned char *end) {
    enum { SIZED_RECORD = 4, PARAM_INFO = 0x17 };
    for (; at < end; at += 4 + (at[0] == SIZED_RECORD ? *(uint16_t *)(at + 2) : 0))
        if (at[1] == PARAM_INFO) {
            function->param_bytes[*(uint16_t *)(at + 8)] = *(uint32_t *)(at + 12) >> 18;
            function->params++;
        }
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    const Elf64_Ehdr *header = (const void *)module->image;
    const Elf64_Shdr *sections = (const void *)(module->image + header->e_shoff);
    const char *names = (const char *)module->image + sections[header->e_shstrndx].sh_offset;
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (strncmp(names + section->sh_name, ".nv.info.", 9) || strcmp(names + section->sh_name + 9, name)) continue;
        *function = malloc(sizeof **function);
        **function = (struct CUfunc_st){module->context, strdup(name), DEFAULT_SHARED};
        read_params(*function, module->image + section->sh_offset, module->image + section->sh_offset + section->sh_size);
        fprintf(journal, "{\"call\": \"load\", \"name\": \"%s\", \"device\": %d}\n", name, module->context->device);
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MAX_SHARED, INVALID_VALUE);
    function->max_shared = value;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) {
    return config == CU_FUNC_CACHE_PREFER_SHARED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const int widths[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    REQUIRE(stack[depth], INVALID_CONTEXT);
    REQUIRE((uintptr_t)out % 64 == 0 && (uintptr_t)address % 16 == 0, INVALID_VALUE);
    REQUIRE(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ && 1 <= rank && rank <= 5, INVALID_VALUE);
    REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, INVALID_VALUE);
    REQUIRE(box[0] * widths[type] % 16 == 0 && (!swizzle || box[0] * widths[type] <= 16 << swizzle), INVALID_VALUE);
    memset(out, 0, sizeof *out);
    struct map *map = (struct map *)out;
    for (unsigned i = 0; i < rank; i++) {
        REQUIRE(0 < shape[i] && shape[i] <= 1ull << 32 && 0 < box[i] && box[i] <= 256, INVALID_VALUE);
        REQUIRE(0 < steps[i] && steps[i] <= 8, INVALID_VALUE);
        REQUIRE(!i || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
        map->shape[i] = shape[i], map->box[i] = box[i], map->steps[i] = steps[i];
        if (i) map->strides[i - 1] = strides[i - 1];
    }
    map->address = (uintptr_t)address, map->flags = 1 << 21, map->type = type, map->rank = rank;
    map->interleave = interleave, map->swizzle = swizzle, map->promotion = promotion, map->fill = fill;
    fprintf(journal, "{\"call\": \"encode\"}\n");
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
    if (mock_before_launch) mock_before_launch();
    if (mock_launch_result) return mock_launch_result;
    REQUIRE(stack[depth], INVALID_CONTEXT);
    REQUIRE(function->context == stack[depth], INVALID_HANDLE);
    REQUIRE(config->gridDimX && config->gridDimX < 1u << 31 && config->blockDimX <= 1024 && !extra, INVALID_VALUE);
    REQUIRE(config->sharedMemBytes <= function->max_shared, INVALID_VALUE);
    REQUIRE(bases_are_mapped(function, params), ILLEGAL_ADDRESS);
    int dependent = 0;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE);
        dependent = config->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    if (mock_unlogged_launches) return CUDA_SUCCESS;
    flockfile(journal);
    fprintf(journal,
            "{\"call\": \"launch\", \"name\": \"%s\", \"device\": %d, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
            "\"shared\": %u, \"stream\": %lu, \"dependent\": %s, \"params\": [",
            function->name, stack[depth]->device, config->gridDimX, config->gridDimY, config->gridDimZ,
            config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes,
            (unsigned long)config->hStream, dependent ? "true" : "false");
    for (int i = 0; i < function->params; i++) {
        fputs(i ? ", \"" : "\"", journal);
        for (int j = 0; j < function->param_bytes[i]; j++) fprintf(journal, "%02x", ((unsigned char *)params[i])[j]);
        fputc('"', journal);
    }
    fputs("]}\n", journal);
    funlockfile(journal);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr pointer) {
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)values[i] = pointer;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)values[i] = CU_MEMORYTYPE_DEVICE;
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    REQUIRE(stack[depth], INVALID_CONTEXT);
    *device = stack[depth]->device;
    return CUDA_SUCCESS;
}

/* cuda-bindings asks for every function this way, by the name that it has before cuda.h adds a version. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    Dl_info self;
    char versioned[128];
    dladdr(contexts, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(library, versioned) ?: dlsym(library, name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* Triton's launcher links to these, and calls none of them here. */
#define UNSUPPORTED(name) \
    CUresult mock_##name(void) __asm__(#name); \
    CUresult mock_##name(void) { return CUDA_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuStreamIsCapturing)
