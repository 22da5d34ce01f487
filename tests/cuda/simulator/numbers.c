#include "numbers.h"

#include <math.h>

__extension__ typedef union {
  _Float16 value;
  uint16_t bits;
} half_pun;

typedef union {
  float value;
  uint32_t bits;
} float_pun;

float sim_from_f16(uint16_t bits) {
  return (float)(half_pun){.bits = bits}.value;
}

uint16_t sim_to_f16(float value) {
  return __extension__(half_pun){.value = (_Float16)value}.bits;
}

/* The bits of `value`, rounded to nearest even so that the lowest `dropped` are zero. */
static uint32_t shorten(float value, int dropped) {
  uint32_t unit = 1U << dropped;
  uint32_t bits = (float_pun){.value = value}.bits;
  if (isnan(value)) return 0x7fff0000;
  bits += unit / 2 - 1 + ((bits >> dropped) & 1);
  return bits & ~(unit - 1);
}

uint16_t sim_to_bf16(float value) {
  return (uint16_t)(shorten(value, 16) >> 16);
}

double sim_round_tf32(double value) {
  return (float_pun){.bits = shorten((float)value, 13)}.value;
}

size_t sim_size(sim_type type) {
  static const size_t sizes[] = {
      [SIM_F64] = 8, [SIM_F32] = 4, [SIM_F16] = 2, [SIM_BF16] = 2, [SIM_I32] = 4, [SIM_U8] = 1};
  return sizes[type];
}

double sim_load(sim_type type, const void *array, int64_t index) {
  switch (type) {
  case SIM_F64:
    return ((const double *)array)[index];
  case SIM_F32:
    return ((const float *)array)[index];
  case SIM_F16:
    return sim_from_f16(((const uint16_t *)array)[index]);
  case SIM_BF16:
    return (float_pun){.bits = (uint32_t)((const uint16_t *)array)[index] << 16}.value;
  case SIM_I32:
    return ((const int32_t *)array)[index];
  default:
    return ((const uint8_t *)array)[index];
  }
}

void sim_store(sim_type type, void *array, int64_t index, double value) {
  switch (type) {
  case SIM_F64:
    ((double *)array)[index] = value;
    break;
  case SIM_F32:
    ((float *)array)[index] = (float)value;
    break;
  case SIM_F16:
    ((uint16_t *)array)[index] = sim_to_f16((float)value);
    break;
  case SIM_BF16:
    ((uint16_t *)array)[index] = sim_to_bf16((float)value);
    break;
  case SIM_I32:
    ((int32_t *)array)[index] = (int32_t)llrint(value);
    break;
  default:
    ((uint8_t *)array)[index] = (uint8_t)llrint(value);
  }
}

double sim_round(sim_type type, double value) {
  union {
    double f64;
    float f32;
    int32_t i32;
    uint16_t half;
  } element = {0};
  sim_store(type, &element, 0, value);
  return sim_load(type, &element, 0);
}
