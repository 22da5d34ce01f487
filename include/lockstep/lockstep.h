/* Lockstep: distributed data-parallel training. This header includes the whole public API, but for
 * <lockstep/dlpack.h> and <lockstep/mpi.h>, which need their vendors' headers. */
#ifndef LOCKSTEP_LOCKSTEP_H
#define LOCKSTEP_LOCKSTEP_H

#include <lockstep/custom_ops.h>
#include <lockstep/data.h>
#include <lockstep/feeding.h>
#include <lockstep/graph.h>
#include <lockstep/parts.h>
#include <lockstep/sequences.h>
#include <lockstep/settings.h>
#include <lockstep/status.h>
#include <lockstep/train.h>
#include <lockstep/types.h>
#include <lockstep/world.h>

#endif
