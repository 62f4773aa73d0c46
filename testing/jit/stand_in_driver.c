/* The driver's functions that an exported C file calls, leading to the simulator. The test sets the pointers. */
#include <stdint.h>
#include <stdlib.h>

void* (*find_kernel)(const void* image, const char* name);
int (*launch)(const void*, void*, void**, void**);
int (*encode)(void*, int, uint32_t, void*, const void*, const void*, const void*, const void*, int, int, int, int);
int (*encode_im2col)(void*, int, uint32_t, void*, const void*, const void*, const void*, const void*, uint32_t, uint32_t,
                     const void*, int, int, int, int);
int capability = 90, allocations;
/* As a faulty driver may, this one can set bit 85 of each descriptor. A launch counts those that still have it. */
int marks_maps, marked_maps;
static uint64_t* maps[8];
static int map_count;

int cuGetErrorString(int error, const char** text) { return *text = error ? "a driver's error" : "no error", 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? capability / 10 : which == 76 ? capability % 10 : 2, 0;
}
int cuPointerGetAttribute(int* device, int attribute, uint64_t pointer) { return *device = 0, !pointer; }
int cuMemAllocAsync(void** pointer, size_t bytes, void* stream) { return ++allocations, posix_memalign(pointer, 256, bytes); }
int cuMemFreeAsync(void* pointer, void* stream) { return --allocations, free(pointer), 0; }
int cuLibraryLoadData(const void** library, const void* image) { return *library = image, 0; }
int cuLibraryGetKernel(void** kernel, void* library, const char* name) { return !(*kernel = find_kernel(library, name)); }
int cuKernelGetFunction(void** function, void* kernel) { return *function = kernel, 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuFuncGetAttribute(int* value) { return *value = 255, 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 1, 0; }
int cuOccupancyMaxActiveClusters(int* clusters) { return *clusters = 1, 0; }
int cuLaunchKernelEx(const void* config, void* kernel, void** arguments, void** extra) {
  for (; map_count; maps[map_count][1] &= ~(1 << 21)) marked_maps += maps[--map_count][1] >> 21 & 1;
  return launch(config, kernel, arguments, extra);
}
int cuTensorMapEncodeIm2col(void* map, int type, uint32_t rank, void* address, const void* shape, const void* strides,
                            const void* lower, const void* upper, uint32_t channels, uint32_t pixels, const void* steps,
                            int interleave, int swizzle, int promotion, int fill) {
  return encode_im2col(map, type, rank, address, shape, strides, lower, upper, channels, pixels, steps, interleave, swizzle,
                       promotion, fill);
}
int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, void* address, const void* shape, const void* strides,
                           const void* box, const void* steps, int interleave, int swizzle, int promotion, int fill) {
  const int error = encode(map, type, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill);
  if (!error && marks_maps) (maps[map_count++] = map)[1] |= 1 << 21;
  return error;
}
