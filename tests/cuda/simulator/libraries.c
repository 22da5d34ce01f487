/* Loading images and launching their kernels. As in CUDA, a library serves every device. */
#include "kernels.h"
#include "memory.h"
#include "streams.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUkern_st {
  cudaKernel_t next;
  cudaLibrary_t library;
  char name[];
};

struct CUlib_st {
  cudaKernel_t kernels;
  void *compiled; /* NULL until the first launch. */
  size_t bytes;
  char texts[];
};

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code,
                                enum cudaJitOption *jitOptions, void **jitOptionsValues,
                                unsigned numJitOptions, enum cudaLibraryOption *libraryOptions,
                                void **libraryOptionValues, unsigned numLibraryOptions) {
  if (numJitOptions || numLibraryOptions) sim_fail("options for loading are not simulated");
  if (!code) return cudaErrorInvalidValue;
  if (strncmp(code, SIM_IMAGE_MAGIC, sizeof SIM_IMAGE_MAGIC) != 0)
    return cudaErrorInvalidKernelImage;
  sim_image image;
  memcpy(&image, code, sizeof image);
  if (image.architecture != 90) return cudaErrorNoKernelImageForDevice;
  *library = sim_allocate(sizeof **library + image.bytes);
  (*library)->bytes = image.bytes;
  memcpy((*library)->texts, (const char *)code + sizeof image, image.bytes);
  SIM_LOCK();
  sim_save_program((*library)->texts);
  return cudaSuccess;
}

/* Nothing is compiled yet, so a wrong name shows at the launch. */
cudaError_t cudaLibraryGetKernel(cudaKernel_t *pKernel, cudaLibrary_t library, const char *name) {
  if (!library || !name) return cudaErrorInvalidValue;
  SIM_LOCK();
  cudaKernel_t kernel = sim_allocate(sizeof *kernel + strlen(name) + 1);
  kernel->next = library->kernels;
  kernel->library = library;
  memcpy(kernel->name, name, strlen(name) + 1);
  *pKernel = library->kernels = kernel;
  return cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  if (!library) return cudaErrorInvalidValue;
  while (library->kernels) {
    cudaKernel_t kernel = library->kernels;
    library->kernels = kernel->next;
    free(kernel);
  }
  free(library);
  return cudaSuccess;
}

static void resolve(const struct CUkern_st *kernel, sim_launch *launch) {
  cudaLibrary_t library = kernel->library;
  if (!library->compiled) library->compiled = sim_compile(library->texts, library->bytes);
  launch->module = dlsym(library->compiled, "simulator_module");
  launch->kernel = dlsym(library->compiled, kernel->name);
  if (!launch->module || !launch->kernel) sim_fail("the program has no kernel %s", kernel->name);
  snprintf(launch->name, sizeof launch->name, "%s", kernel->name);
}

static void freeze_arguments(sim_launch *launch, const void *arguments) {
  if (launch->module->argument_bytes > sizeof launch->arguments)
    sim_fail("the arguments of %s exceed %zu bytes", launch->name, sizeof launch->arguments);
  memcpy(launch->arguments, arguments, launch->module->argument_bytes);
  void *const *operands = (void *const *)arguments;
  for (size_t i = 0; i < launch->module->operand_count; i++) {
    if (!operands[i]) continue;
    char what[128];
    snprintf(what, sizeof what, "operand %zu of %s", i, launch->name);
    sim_check_buffer(operands[i], 0, 1, what);
  }
}

static bool within(dim3 size, unsigned x, unsigned y, unsigned z) {
  return size.x && size.y && size.z && size.x <= x && size.y <= y && size.z <= z;
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                             size_t sharedMem, cudaStream_t stream) {
  SIM_LOCK();
  sim_check_stream(stream);
  if (!func || !args) return cudaErrorInvalidValue;
  if (!within(gridDim, INT32_MAX, 65535, 65535) || !within(blockDim, 1024, 1024, 64) ||
      blockDim.x * blockDim.y * blockDim.z > SIM_MAX_THREADS)
    return cudaErrorInvalidConfiguration;
  if (blockDim.y * blockDim.z != 1 || sharedMem)
    sim_fail("only flat blocks with static shared memory are simulated");
  if (sim_real_cudnn()) return cudaSuccess;
  sim_launch launch = {.grid = {gridDim.x, gridDim.y, gridDim.z}, .threads = blockDim.x};
  resolve(func, &launch);
  freeze_arguments(&launch, args[0]);
  return sim_submit(stream, (sim_work){sim_run_grid, sizeof launch}, &launch);
}
