/* What passes between the simulator, in C, and a kernel compiled for the host, in C++. Kernels have
 * no system headers, so this includes none. */
#ifndef SIMULATOR_HOOKS_H
#define SIMULATOR_HOOKS_H

typedef struct {
  unsigned x, y, z;
} sim_index;

typedef struct {
  sim_index thread, block, block_size, grid_size;
  void (*barrier)(void);
  unsigned long (*shuffle)(unsigned mask, unsigned long bits, int flip);
  float (*from_f16)(unsigned short bits);
  unsigned short (*to_f16)(float value);
  unsigned short (*to_bf16)(float value);
} sim_hooks;

/* Each compiled program exports one, as `simulator_module`. */
typedef struct {
  const sim_hooks **hooks;
  unsigned long argument_bytes, operand_count;
  void (*call)(void *kernel, const void *arguments);
  void (*spoil_shared_memory)(void);
} sim_module;

#endif
