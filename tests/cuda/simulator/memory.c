#include "memory.h"

#include "streams.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The margin is an odd multiple of 256, so that nothing is better aligned than CUDA promises. */
enum { MARGIN = 17 * 256, TILE = 16 << 20 };

typedef struct allocation {
  struct allocation *next;
  sim_place place;
  int device;
  char *mapping; /* A margin, the caller's bytes, and another margin. */
  size_t bytes;
} allocation;

static allocation *allocations;

static size_t mapped_bytes(const allocation *block) {
  return block->bytes + 2 * (size_t)MARGIN;
}

/* Large allocations are private views of one file of NaNs, so only written pages cost memory. */
static void fill_with_nans(char *start, size_t bytes) {
  static int tile = -1;
  if (bytes >= TILE && tile < 0) {
    char *nans = memset(sim_allocate(TILE), SIM_NAN_BYTE, TILE);
    tile = memfd_create("nans", MFD_CLOEXEC);
    if (tile < 0 || write(tile, nans, TILE) != TILE) sim_fail("cannot create a file of NaNs");
    free(nans);
  }
  for (; bytes >= TILE; start += TILE, bytes -= TILE) {
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start, TILE, PROT_READ | PROT_WRITE, flags, tile, 0) == MAP_FAILED)
      sim_fail("cannot map the file of NaNs");
  }
  memset(start, SIM_NAN_BYTE, bytes);
}

static void expose(const allocation *block, bool open) {
  if (mprotect(block->mapping, mapped_bytes(block), open ? PROT_READ | PROT_WRITE : PROT_NONE))
    sim_fail("cannot change the protection of device memory");
}

void sim_expose_memory(int device, bool open) {
  for (const allocation *block = allocations; block; block = block->next)
    if (block->place == SIM_ON_DEVICE && block->device == device) expose(block, open);
}

static cudaError_t allocate(sim_place place, size_t bytes, void **out) {
  *out = NULL;
  cudaError_t error = sim_refuse_in_capture();
  if (error || bytes == 0) return error;
  allocation block = {.next = allocations, .place = place, .device = sim_device(), .bytes = bytes};
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  block.mapping = mmap(NULL, mapped_bytes(&block), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (block.mapping == MAP_FAILED) return cudaErrorMemoryAllocation;
  fill_with_nans(block.mapping, mapped_bytes(&block));
  ASAN_POISON_MEMORY_REGION(block.mapping, MARGIN);
  ASAN_POISON_MEMORY_REGION(block.mapping + MARGIN + bytes, MARGIN);
  if (place == SIM_ON_DEVICE) expose(&block, false);
  allocations = sim_allocate(sizeof block);
  *allocations = block;
  *out = block.mapping + MARGIN;
  return cudaSuccess;
}

/* The link to the allocation around `pointer`, or the NULL that ends the list. */
static allocation **find(const void *pointer) {
  allocation **link = &allocations;
  while (*link && !sim_overlap((*link)->mapping, mapped_bytes(*link), pointer, 1))
    link = &(*link)->next;
  return link;
}

static cudaError_t release(sim_place place, void *pointer) {
  cudaError_t error = sim_refuse_in_capture();
  if (error || !pointer) return error;
  allocation *block = *find(pointer);
  if (!block || block->place != place || pointer != block->mapping + MARGIN)
    return cudaErrorInvalidValue;
  if (place == SIM_ON_DEVICE) sim_check_device(block->device, "the memory being freed");
  sim_finish(block->device, SIM_ALL_QUEUES);
  *find(pointer) = block->next;
  ASAN_UNPOISON_MEMORY_REGION(block->mapping, MARGIN);
  ASAN_UNPOISON_MEMORY_REGION(block->mapping + MARGIN + block->bytes, MARGIN);
  munmap(block->mapping, mapped_bytes(block));
  free(block);
  return cudaSuccess;
}

bool sim_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
  return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

sim_place sim_locate(const void *start, size_t bytes, const char *what) {
  const allocation *block = *find(start);
  if (!block) return SIM_PAGEABLE;
  if (block->place == SIM_ON_DEVICE) sim_check_device(block->device, what);
  size_t offset = (uintptr_t)start - (uintptr_t)(block->mapping + MARGIN);
  if (offset > block->bytes || bytes > block->bytes - offset)
    sim_fail("%s, %zu bytes at offset %td, overruns its allocation of %zu bytes", what, bytes,
             (ptrdiff_t)offset, block->bytes);
  return block->place;
}

void sim_check_buffer(const void *start, size_t bytes, size_t alignment, const char *what) {
  if (sim_locate(start, bytes, what) == SIM_PAGEABLE)
    sim_fail("%s (%p) is neither device nor pinned memory", what, start);
  if (alignment > 1 && (uintptr_t)start % alignment)
    sim_fail("%s (%p) is not aligned to %zu bytes", what, start, alignment);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  struct cudaDeviceProp properties;
  cudaError_t error = cudaGetDeviceProperties(&properties, sim_device());
  if (error) return error;
  SIM_LOCK();
  *free = *total = properties.totalGlobalMem;
  for (const allocation *block = allocations; block; block = block->next)
    if (block->place == SIM_ON_DEVICE && block->device == sim_device()) *free -= block->bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
  sim_log("cudaMalloc");
  size_t available, total;
  cudaError_t error = cudaMemGetInfo(&available, &total);
  if (error) return error;
  if (size > available) return cudaErrorMemoryAllocation;
  SIM_LOCK();
  return allocate(SIM_ON_DEVICE, size, devPtr);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
  unsigned known = cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined;
  if (flags & ~known) return cudaErrorInvalidValue;
  SIM_LOCK();
  return allocate(SIM_PINNED, size, pHost);
}

cudaError_t cudaFree(void *devPtr) {
  SIM_LOCK();
  return release(SIM_ON_DEVICE, devPtr);
}

cudaError_t cudaFreeHost(void *ptr) {
  SIM_LOCK();
  return release(SIM_PINNED, ptr);
}
