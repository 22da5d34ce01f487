/* Lockstep: distributed data-parallel training. This header includes the whole public API. */
#ifndef LOCKSTEP_LOCKSTEP_H
#define LOCKSTEP_LOCKSTEP_H

#include <lockstep/data.h>
#include <lockstep/feeding.h>
#include <lockstep/graph.h>
#include <lockstep/sequences.h>
#include <lockstep/settings.h>
#include <lockstep/status.h>
#include <lockstep/train.h>
#include <lockstep/types.h>
#include <lockstep/world.h>

#endif
