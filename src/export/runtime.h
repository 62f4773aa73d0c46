/* The part of an exported C file that is the same for every kernel. It is C99, and compiles as C++ too. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define TL_HELPER static __attribute__((unused))

/* What is needed of cuda.h, so that the driver's library is enough to build. */
typedef struct {
  int32_t id, padding, value[16];
} tl_attribute;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  tl_attribute* attributes;
  uint32_t attribute_count;
} tl_config;

typedef struct {
  uint64_t words[16];
} __attribute__((aligned(128))) tl_tensor_map;

enum { TL_COOPERATIVE = 2, TL_DEPENDENT_LAUNCH = 6 };
enum { TL_REGISTERS = 4, TL_DYNAMIC_SHARED_BYTES = 8, TL_LARGE_CLUSTERS = 14 };
enum { TL_MULTIPROCESSORS = 16, TL_MAJOR = 75, TL_MINOR = 76 };
enum { TL_DEVICE_OF_POINTER = 9 };

#ifdef __cplusplus
extern "C" {
#endif
int cuGetErrorString(int error, const char** text);
int cuCtxGetDevice(int* device);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuPointerGetAttribute(void* value, int attribute, uint64_t pointer);
int cuMemAllocAsync(uint64_t* pointer, size_t bytes, void* stream);
int cuMemFreeAsync(uint64_t pointer, void* stream);
int cuLibraryLoadData(void** library, const void* image, int*, void**, unsigned, int*, void**, unsigned);
int cuLibraryGetKernel(void** kernel, void* library, const char* name);
int cuKernelGetFunction(void** function, void* kernel);
int cuKernelSetAttribute(int attribute, int value, void* kernel, int device);
int cuFuncGetAttribute(int* value, int attribute, void* function);
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* function, int threads, size_t shared_bytes);
int cuOccupancyMaxActiveClusters(int* clusters, void* function, const tl_config* config);
int cuTensorMapEncodeTiled(tl_tensor_map* map, int type, uint32_t rank, void* address, const uint64_t* shape,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill);
int cuTensorMapEncodeIm2col(tl_tensor_map* map, int type, uint32_t rank, void* address, const uint64_t* shape,
                            const uint64_t* strides, const int* lower, const int* upper, uint32_t channels,
                            uint32_t pixels, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
int cuLaunchKernelEx(const tl_config* config, void* function, void** arguments, void** extra);
#ifdef __cplusplus
}
#endif

/* The kernel's own errors follow these. */
enum { TL_OVERFLOW = -1, TL_ZERO_DIVISOR = -2, TL_BAD_GRID = -3, TL_UNFIT = -4, TL_WRONG_GPU = -5, TL_FEW_REGISTERS = -6 };
#define TL_COMMON_MESSAGES                                                         \
  "With these arguments, a size, the grid or a condition overflows its type",      \
  "With these arguments, a size or the grid divides by zero",                      \
  "With these arguments, the grid is too large, or no whole number of clusters",   \
  "The kernel's instructions cannot take the address or the strides of a tensor",  \
  "The kernel was not exported for this GPU's architecture",                       \
  "The kernel got fewer registers than its warps trade, and would hang"

#define TL_TRY(call) do { int tl_status = (call); if (tl_status) return tl_status; } while (0)
/* A failed formula comes first, as it may be why the condition fails. */
#define TL_REQUIRE(condition, code) do { int tl_holds = !!(condition); TL_TRY(*e); if (!tl_holds) return (code); } while (0)

/* The operators of formulas that can fail. They note it in `e`. */
TL_HELPER int64_t tl_fail(int* e, int code) { *e = *e ? *e : code; return 0; }
TL_HELPER int64_t tl_add(int* e, int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &a) ? tl_fail(e, TL_OVERFLOW) : a; }
TL_HELPER int64_t tl_sub(int* e, int64_t a, int64_t b) { return __builtin_sub_overflow(a, b, &a) ? tl_fail(e, TL_OVERFLOW) : a; }
TL_HELPER int64_t tl_mul(int* e, int64_t a, int64_t b) { return __builtin_mul_overflow(a, b, &a) ? tl_fail(e, TL_OVERFLOW) : a; }
TL_HELPER int64_t tl_in(int* e, int64_t a, int64_t low, int64_t high) { return low <= a && a <= high ? a : tl_fail(e, TL_OVERFLOW); }
TL_HELPER int64_t tl_shr(int* e, int64_t a, int64_t b) { return a >> tl_in(e, b, 0, 63); }
TL_HELPER int64_t tl_wrapping_shl(int* e, int64_t a, int64_t b) { return (int64_t)((uint64_t)a << tl_in(e, b, 0, 63)); }
TL_HELPER int64_t tl_shl(int* e, int64_t a, int64_t b) {
  const int64_t shifted = tl_wrapping_shl(e, a, b);
  return tl_shr(e, shifted, b) == a ? shifted : tl_fail(e, TL_OVERFLOW);
}
TL_HELPER int64_t tl_div(int* e, int64_t a, int64_t b) { return b == 0 ? tl_fail(e, TL_ZERO_DIVISOR) : b == -1 ? tl_sub(e, 0, a) : a / b; }
TL_HELPER int64_t tl_rem(int* e, int64_t a, int64_t b) { return b == 0 ? tl_fail(e, TL_ZERO_DIVISOR) : b == -1 ? 0 : a % b; }
TL_HELPER int64_t tl_floor_div(int* e, int64_t a, int64_t b) { return tl_div(e, a, b) - (tl_rem(e, a, b) && (a < 0) != (b < 0)); }
TL_HELPER int64_t tl_floor_mod(int* e, int64_t a, int64_t b) {
  const int64_t rest = tl_rem(e, a, b);
  return rest && (a < 0) != (b < 0) ? rest + b : rest;
}
TL_HELPER int64_t tl_min(int64_t a, int64_t b) { return a < b ? a : b; }
TL_HELPER int64_t tl_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* The bytes from a tensor's first element to behind its last, or -1 if a size is negative. Null strides are contiguous. */
TL_HELPER int64_t tl_reach(int* e, int rank, const int64_t* shape, const int64_t* strides, int bits) {
  int64_t last = 0, dense = 1, is_empty = 0;
  for (int dim = 0; dim < rank; ++dim) {
    if (shape[dim] < 0 || (strides && strides[dim] < 0)) return -1;
    is_empty |= !shape[dim];
  }
  for (int dim = rank - 1; dim >= 0 && !is_empty; --dim) {
    last = tl_add(e, last, tl_mul(e, shape[dim] - 1, strides ? strides[dim] : dense));
    dense = strides ? 1 : tl_mul(e, dense, shape[dim]);
  }
  return is_empty ? 0 : tl_add(e, tl_mul(e, tl_add(e, last, 1), bits), 7) / 8;
}

/* Whether each dim steps over all that the dims with shorter strides reach, so that no two elements coincide. */
TL_HELPER int tl_is_nested(int rank, const int64_t* shape, const int64_t* strides) {
  for (int dim = 0; dim < rank; ++dim) {
    int64_t reach = 0;
    for (int other = 0; other < rank; ++other)
      if (other != dim && strides[other] <= strides[dim]) reach += (shape[other] - 1) * strides[other];
    if (shape[dim] > 1 && strides[dim] <= reach) return 0;
  }
  return 1;
}

/* A tensor has three slots: its address, and the bounds of its memory. */
TL_HELPER int tl_is_empty(const int64_t* tensor) { return tensor[1] == tensor[2]; }
TL_HELPER int tl_overlap(const int64_t* a, const int64_t* b) { return a[1] < b[2] && b[1] < a[2]; }
TL_HELPER int tl_is_on(const int64_t* tensor, int device) {
  int owner = -1;
  return tl_is_empty(tensor) || (!cuPointerGetAttribute(&owner, TL_DEVICE_OF_POINTER, (uint64_t)tensor[0]) && owner == device);
}

TL_HELPER int tl_allocate(int64_t* tensor, void* stream) {
  uint64_t address = 0;
  if (tensor[2]) TL_TRY(cuMemAllocAsync(&address, (size_t)tensor[2], stream));
  tensor[0] = tensor[1] = (int64_t)address, tensor[2] += (int64_t)address;
  return 0;
}

TL_HELPER int tl_capability(int device, int* capability) {
  int major, minor;
  TL_TRY(cuDeviceGetAttribute(&major, TL_MAJOR, device));
  TL_TRY(cuDeviceGetAttribute(&minor, TL_MINOR, device));
  *capability = 10 * major + minor;
  return 0;
}

enum { TL_MOST_DEVICES = 64 };

typedef struct {
  const unsigned char* image;
  void* library;
} tl_module;

typedef struct {
  tl_module* module;
  const char* name;
  int threads, shared_bytes, cluster[3], entry_registers, is_persistent, is_dependent, is_cooperative;
} tl_function;

/* What a function's first call on each GPU finds out. */
typedef struct {
  void* kernel;
  int resident_blocks[TL_MOST_DEVICES];
  char is_ready[TL_MOST_DEVICES];
} tl_loaded;

TL_HELPER int tl_load_alone(const tl_function* f, tl_loaded* loaded, int device) {
  void* function;
  int registers, count = 0, each = f->cluster[0];
  if (loaded->is_ready[device]) return 0;
  if (!f->module->library) TL_TRY(cuLibraryLoadData(&f->module->library, f->module->image, 0, 0, 0, 0, 0, 0));
  if (!loaded->kernel) TL_TRY(cuLibraryGetKernel(&loaded->kernel, f->module->library, f->name));
  TL_TRY(cuKernelSetAttribute(TL_DYNAMIC_SHARED_BYTES, f->shared_bytes, loaded->kernel, device));
  if (f->cluster[0] * f->cluster[1] * f->cluster[2] > 8) TL_TRY(cuKernelSetAttribute(TL_LARGE_CLUSTERS, 1, loaded->kernel, device));
  TL_TRY(cuKernelGetFunction(&function, loaded->kernel));
  TL_TRY(cuFuncGetAttribute(&registers, TL_REGISTERS, function));
  if (registers < f->entry_registers) return TL_FEW_REGISTERS;
  if (f->is_persistent && each > 1) {
    const tl_config config = {{(uint32_t)each, 1, 1}, {(uint32_t)f->threads, 1, 1}, (uint32_t)f->shared_bytes, 0, 0, 0};
    TL_TRY(cuOccupancyMaxActiveClusters(&count, function, &config));
  } else if (f->is_persistent) {
    TL_TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&each, function, f->threads, (size_t)f->shared_bytes));
    TL_TRY(cuDeviceGetAttribute(&count, TL_MULTIPROCESSORS, device));
  }
  loaded->resident_blocks[device] = count * each;
  __atomic_store_n(&loaded->is_ready[device], 1, __ATOMIC_RELEASE);
  return 0;
}

TL_HELPER int tl_load(const tl_function* f, tl_loaded* loaded, int device) {
  static char lock;
  int status;
  if (device >= TL_MOST_DEVICES) return TL_WRONG_GPU;
  if (__atomic_load_n(&loaded->is_ready[device], __ATOMIC_ACQUIRE)) return 0;
  while (__atomic_test_and_set(&lock, __ATOMIC_ACQUIRE)) {}
  status = tl_load_alone(f, loaded, device);
  __atomic_clear(&lock, __ATOMIC_RELEASE);
  return status;
}

TL_HELPER int tl_has_blocks(const int64_t* grid) { return grid[0] > 0 && grid[1] > 0 && grid[2] > 0; }

TL_HELPER int tl_is_valid_grid(const tl_function* f, const int64_t* grid) {
  for (int axis = 0; axis < 3; ++axis)
    if (grid[axis] > (axis ? 65535 : INT32_MAX) || grid[axis] % f->cluster[axis]) return 0;
  return 1;
}

/* `sizes` are the extents and then the strides in bytes, innermost first. */
TL_HELPER int tl_encode(tl_tensor_map* map, int type, uint32_t rank, int64_t address, const int64_t* sizes, const uint32_t* box, int swizzle) {
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  const uint64_t* shape = (const uint64_t*)sizes;
  return !cuTensorMapEncodeTiled(map, type, rank, (void*)(uintptr_t)address, shape, shape + rank, box, steps, 0, swizzle, 2, 0);
}

TL_HELPER int tl_encode_im2col(tl_tensor_map* map, int type, uint32_t rank, int64_t address, const int64_t* sizes, const uint32_t* box,
                               int swizzle, const int* lower, const int* upper, const uint32_t* steps) {
  const uint64_t* shape = (const uint64_t*)sizes;
  return !cuTensorMapEncodeIm2col(map, type, rank, (void*)(uintptr_t)address, shape, shape + rank, lower, upper, box[0], box[1],
                                  steps, 0, swizzle, 2, 0);
}

/* On Blackwell the driver may set bit 85 for a small tensor that is not dense, and transfers then fault now and then. */
TL_HELPER void tl_mend(tl_tensor_map* map, int element_bytes, int rank, const int64_t* sizes) {
  int64_t span = sizes[0] * element_bytes;
  for (int dim = 1; dim < rank; ++dim) span += (sizes[dim] - 1) * sizes[rank + dim - 1];
  if (span < 128 * 1024) map->words[1] &= ~((uint64_t)1 << 21);
}

TL_HELPER int tl_launch(const tl_function* f, const tl_loaded* loaded, int device, const int64_t* grid, void** arguments, void* stream) {
  tl_attribute attributes[2];
  tl_config config = {{0, 0, 0}, {(uint32_t)f->threads, 1, 1}, (uint32_t)f->shared_bytes, stream, attributes, 0};
  memset(attributes, 0, sizeof attributes);
  attributes[0].value[0] = attributes[1].value[0] = 1;
  if (f->is_dependent) attributes[config.attribute_count++].id = TL_DEPENDENT_LAUNCH;
  if (f->is_cooperative) attributes[config.attribute_count++].id = TL_COOPERATIVE;
  for (int axis = 0; axis < 3; ++axis)
    config.grid[axis] = (uint32_t)(f->is_persistent ? tl_min(grid[axis], loaded->resident_blocks[device]) : grid[axis]);
  return cuLaunchKernelEx(&config, loaded->kernel, arguments, 0);
}
