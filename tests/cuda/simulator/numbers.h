/* The element types of the vendors' libraries. All arithmetic on them is done in double. */
#ifndef SIMULATOR_NUMBERS_H
#define SIMULATOR_NUMBERS_H

#include <stddef.h>
#include <stdint.h>

typedef enum { SIM_UNKNOWN, SIM_F64, SIM_F32, SIM_F16, SIM_BF16, SIM_I32, SIM_U8 } sim_type;

size_t sim_size(sim_type type);
double sim_load(sim_type type, const void *array, int64_t index);
/* Rounds to nearest even; overflow gives infinity, and integers wrap. */
void sim_store(sim_type type, void *array, int64_t index, double value);
double sim_round(sim_type type, double value);
double sim_round_tf32(double value);

float sim_from_f16(uint16_t bits);
uint16_t sim_to_f16(float value);
uint16_t sim_to_bf16(float value);

#endif
