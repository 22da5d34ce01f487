/* Device and pinned memory. */
#ifndef SIMULATOR_MEMORY_H
#define SIMULATOR_MEMORY_H

#include "simulator.h"

/* Bytes of this value are NaN in every floating-point type. */
enum { SIM_NAN_BYTE = 0xff };

typedef enum { SIM_PAGEABLE, SIM_PINNED, SIM_ON_DEVICE } sim_place;

/* Says where a range lies. Aborts, naming it `what`, if it overruns its allocation or is on a
 * device that is not current. */
sim_place sim_locate(const void *start, size_t bytes, const char *what);
/* Also aborts unless the device can reach the range and it has the alignment. */
void sim_check_buffer(const void *start, size_t bytes, size_t alignment, const char *what);
bool sim_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes);
/* Opens or closes a device's memory to the host's processor. */
void sim_expose_memory(int device, bool open);

#endif
