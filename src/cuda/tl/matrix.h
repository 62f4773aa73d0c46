// Warp-wide matrix instructions, from sm_80 on.
#pragma once

namespace tl {

// Lanes 8i to 8i+7 give the rows of the i-th 8x8 matrix of 16-bit words.
template <int Count, bool Transposed> TL_DEVICE void load_matrices(void* to, const void* row) {
  uint32_t* const r = (uint32_t*)to;
  const uint32_t at = shared_address(row);
  if constexpr (Count == 4 && Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : TL_OPERANDS_4("=r", r, 0) : "r"(at) : "memory");
  else if constexpr (Count == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : TL_OPERANDS_4("=r", r, 0) : "r"(at) : "memory");
  else if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "r"(at) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "r"(at) : "memory");
}

#ifndef TL_NO_MMA
// Unlike a mask, this keeps every NaN a NaN.
TL_DEVICE uint32_t truncate_to_bfloat16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A 16x8 tile of `d` += `a` (16 rows of 32 bytes) times `b` (8 rows of 32 bytes), transposed.
#define TL_MMA(D, kind, A, B, instruction)                                                                     \
  TL_DEVICE void mma(D* d, const A* a, const B* b) {                                                           \
    asm("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"               \
        : TL_OPERANDS_4(kind, d, 0)                                                                            \
        : TL_OPERANDS_4("r", ((const uint32_t*)a), 0), "r"(((const uint32_t*)b)[0]), "r"(((const uint32_t*)b)[1])); \
  }
TL_MMA(float, "+f", half, half, "m16n8k16.row.col.f32.f16.f16.f32")
TL_MMA(float, "+f", bfloat16, bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
TL_MMA(float, "+f", float, float, "m16n8k8.row.col.f32.tf32.tf32.f32")
TL_MMA(float, "+f", float8_e4m3, float8_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32")
TL_MMA(float, "+f", float8_e4m3, float8_e5m2, "m16n8k32.row.col.f32.e4m3.e5m2.f32")
TL_MMA(float, "+f", float8_e5m2, float8_e4m3, "m16n8k32.row.col.f32.e5m2.e4m3.f32")
TL_MMA(float, "+f", float8_e5m2, float8_e5m2, "m16n8k32.row.col.f32.e5m2.e5m2.f32")
TL_MMA(int, "+r", int8_t, int8_t, "m16n8k32.row.col.s32.s8.s8.s32")
TL_MMA(int, "+r", int8_t, uint8_t, "m16n8k32.row.col.s32.s8.u8.s32")
TL_MMA(int, "+r", uint8_t, int8_t, "m16n8k32.row.col.s32.u8.s8.s32")
TL_MMA(int, "+r", uint8_t, uint8_t, "m16n8k32.row.col.s32.u8.u8.s32")
#endif

}  // namespace tl
