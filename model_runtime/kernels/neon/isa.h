// Arm's NEON with the dot product: 32 registers of 128 bits, and signed sums in 32 bits.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

constexpr int kLanes = 4;
using Floats = float32x4_t;
using Ints = int32x4_t;
using Half = uint16_t;

inline Floats load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
inline Floats load(const int8_t* p) {
  int32_t word;
  std::memcpy(&word, p, 4);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word))))));
}
inline void store(Half* p, Floats x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }
inline float sum_of(Floats x) { return vaddvq_f32(x); }
inline float max_of(Floats x) { return vmaxvq_f32(x); }

inline void store_bytes(int8_t* p, Floats a, Floats b, int offset) {
  int16x8_t shorts = vcombine_s16(vmovn_s32(vcvtnq_s32_f32(a)), vmovn_s32(vcvtnq_s32_f32(b)));
  vst1_s8(p, vadd_s8(vmovn_s16(shorts), vdup_n_s8((int8_t)offset)));
}

constexpr int kTileRows = 6, kPanelVectors = 4, kQueryVectors = 4, kKeyRows = 4;
constexpr int kZeroPoint = 0, kActivationRange = 127;
constexpr bool kShortSums = false;

inline Ints dot(Ints sums, Ints activations, Ints weights) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(activations), vreinterpretq_s8_s32(weights));
}

inline Ints widen(Ints sums) { return sums; }
