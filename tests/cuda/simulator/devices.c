/* Which devices there are, and which one each thread uses. */
#include "simulator.h"

#include <cuda_runtime_api.h>

static _Thread_local int current;

int sim_device(void) {
  return current;
}

void sim_check_device(int device, const char *what) {
  if (device != current)
    sim_fail("%s belongs to device %d, but device %d is current", what, device, current);
}

cudaError_t cudaGetDeviceCount(int *count) {
  long devices = sim_setting("SIMULATOR_DEVICES", 8);
  if (devices > SIM_MAX_DEVICES) sim_fail("there can be at most %d devices", SIM_MAX_DEVICES);
  *count = (int)devices;
  return devices ? cudaSuccess : cudaErrorNoDevice;
}

static cudaError_t check_ordinal(int device) {
  int count;
  cudaError_t error = cudaGetDeviceCount(&count);
  if (error) return error;
  return device >= 0 && device < count ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaSetDevice(int device) {
  cudaError_t error = check_ordinal(device);
  if (!error) current = device;
  return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
  cudaError_t error = check_ordinal(device);
  if (error) return error;
  *prop = (struct cudaDeviceProp){
      .name = "Simulated GPU",
      .major = 9,
      .minor = 0,
      .multiProcessorCount = (int)sim_setting("SIMULATOR_MULTIPROCESSORS", 2),
      .totalGlobalMem = (size_t)sim_setting("SIMULATOR_MEMORY_MB", 81920) << 20,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .unifiedAddressing = 1,
      .pciBusID = device,
  };
  return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
  static const struct {
    cudaError_t error;
    const char *text;
  } texts[] = {
      {cudaSuccess, "no error"},
      {cudaErrorInvalidValue, "invalid argument"},
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorNoDevice, "no CUDA-capable device is detected"},
      {cudaErrorInvalidDevice, "invalid device ordinal"},
      {cudaErrorInvalidKernelImage, "device kernel image is invalid"},
      {cudaErrorNoKernelImageForDevice, "the kernel image is for another architecture"},
      {cudaErrorIllegalState, "the stream is in the wrong state of capture"},
      {cudaErrorNotReady, "device not ready"},
      {cudaErrorStreamCaptureUnsupported, "the call is not permitted during a capture"},
      {cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture"},
      {cudaErrorStreamCaptureUnmatched, "the capture began on another stream"},
      {cudaErrorStreamCaptureUnjoined, "a captured stream was not joined back"},
      {cudaErrorStreamCaptureIsolation, "a captured stream waits for work outside the capture"},
      {cudaErrorStreamCaptureWrongThread, "the capture began on another thread"},
      {cudaErrorCapturedEvent, "the event was last recorded in a capture that has ended"},
  };
  for (size_t i = 0; i < SIM_COUNT(texts); i++)
    if (texts[i].error == error) return texts[i].text;
  return "unrecognized error code";
}
