// The few declarations of DLPack and of the CUDA driver that the launcher needs, so that it builds without either.
#pragma once

#include <stdint.h>

typedef struct {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct DLPackExchangeAPI {
  uint32_t major, minor;
  struct DLPackExchangeAPI* previous;
  void *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, DLTensor* tensor);
  int (*current_stream)(int device_type, int32_t device_id, void** stream);
} DLPackExchangeAPI;

typedef struct {
  int32_t id, padding;
  int32_t value[16];
} LaunchAttribute;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
} LaunchConfig;

enum { ATTRIBUTE_COOPERATIVE = 2, ATTRIBUTE_DEPENDENT_LAUNCH = 6 };

typedef int (*LaunchFunction)(const LaunchConfig* config, void* function, void** arguments, void** extra);
typedef int (*EncodeFunction)(void* map, int type, uint32_t rank, void* address, const uint64_t* shape, const uint64_t* strides,
                              const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
typedef int (*EncodeIm2colFunction)(void* map, int type, uint32_t rank, void* address, const uint64_t* shape,
                                    const uint64_t* strides, const int* lower, const int* upper, uint32_t channels,
                                    uint32_t pixels, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
typedef int (*GetContextFunction)(void** context);
typedef int (*SetContextFunction)(void* context);
typedef int (*IsCapturingFunction)(void* stream, int* status);
