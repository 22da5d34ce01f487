/* A test double for the CUDA runtime, NVRTC, cuBLASLt, cuDNN and NCCL. It computes on the host what
 * the vendors define, as late and in as awkward an order as they allow. Misuse returns the vendor's
 * error where there is one, and otherwise aborts with a message.
 *
 *   SIMULATOR_FOLDER           holds programs, compiled kernels and NCCL's meeting files
 *   SIMULATOR_DEVICES          how many GPUs there are (8)
 *   SIMULATOR_MEMORY_MB        the memory of each (81920)
 *   SIMULATOR_MULTIPROCESSORS  the multiprocessors of each (2)
 *   SIMULATOR_LOG              a file that gets the names of a few calls, one per line
 *   SIMULATOR_PLANT            leading-dimension, missing-wait, no-epilogue, stalled-collective,
 *                              hung-abort (also stalls) or stuck-launch (on GPU 1)
 *   SIMULATOR_REAL_CUDNN       the real libcudnn, to judge graphs; no stream work runs then
 *
 * One lock guards all shared state. Entry points take it; the sim_ functions expect it held. */
#ifndef SIMULATOR_H
#define SIMULATOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SIM_COUNT(array) (sizeof(array) / sizeof *(array))

enum { SIM_MAX_DEVICES = 16, SIM_PATH = 4096 };

/* Holds the lock until the end of the enclosing block. */
#define SIM_LOCK() __attribute__((cleanup(sim_unlock), unused)) const int lock_held = sim_lock()
int sim_lock(void);
void sim_unlock(const int *held);
/* Lets go of the lock for a moment, so that other ranks can catch up. */
void sim_pause(void);

__attribute__((noreturn, format(printf, 1, 2))) void sim_fail(const char *format, ...);
/* Zeroed memory; never NULL. */
__attribute__((returns_nonnull)) void *sim_allocate(size_t bytes);
long sim_setting(const char *name, long fallback);
bool sim_planted(const char *fault);
void sim_log(const char *call);
/* The path of the real cuDNN if it is in use, else NULL. */
const char *sim_real_cudnn(void);
/* Formats a path under SIMULATOR_FOLDER and creates the folders that lead to it. */
__attribute__((format(printf, 2, 3))) void sim_path(char path[SIM_PATH], const char *format, ...);
/* Spreads consecutive numbers over all 64 bits. */
uint64_t sim_scramble(uint64_t number);

/* The calling thread's current device. */
int sim_device(void);
/* Aborts unless `device`, which owns `what`, is current. */
void sim_check_device(int device, const char *what);

#endif
