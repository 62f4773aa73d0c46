// The CUDA headers that foreign text may use without including them, where they are installed.
#pragma once

#include <tl/hardware.h>

#if __has_include(<cuda_fp16.h>) && __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// nvcc has these, and NVRTC has them under their C names.
#define __builtin_memcpy memcpy
#define __builtin_memset memset

namespace tl {

// Programs call this by name: add `bytes` of shared floats to global ones, as part of the open bulk group.
TL_DEVICE void tma_store_add(const float* from, float* to, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

}  // namespace tl
