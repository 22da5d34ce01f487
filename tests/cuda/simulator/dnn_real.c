/* Passes descriptors on to the real cuDNN, which can plan for a described GPU that is not there. */
#include "dnn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <string.h>

static const char h100[] =
    "{\"deviceName\":\"NVIDIA H100 80GB HBM3\",\"deviceVer\":900,\"driverVer\":13000,"
    "\"cudaDeviceId\":0,\"pciDeviceId\":0,\"isTccDriver\":0,\"supportCoopLaunch\":1,"
    "\"totalGlobalMem\":85000000000,\"l2CacheSize\":52428800,\"multiProcessorCount\":132,"
    "\"smClockRateKHz\":1980000,\"memClockRateKHz\":2619000,\"warpSize\":32,"
    "\"maxGridSize\":[2147483647,65535,65535],\"maxBlockSize\":[1024,1024,64],"
    "\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":2048,\"maxCtasPerSM\":32,"
    "\"regsPerBlock\":65536,\"maxRegistersPerSM\":65536,\"maxSharedMemoryPerBlock\":49152,"
    "\"maxSharedMemoryPerBlockOptin\":232448,\"reservedSharedMemoryPerBlock\":1024}";

static struct {
  __typeof__(cudnnBackendCreateDescriptor) *create;
  __typeof__(cudnnBackendDestroyDescriptor) *destroy;
  __typeof__(cudnnBackendSetAttribute) *set;
  __typeof__(cudnnBackendGetAttribute) *get;
  __typeof__(cudnnBackendFinalize) *finalize;
  __typeof__(cudnnGetLastErrorString) *explain;
  cudnnBackendDescriptor_t properties;
} real;

/* The last plan that got as far as loading its kernel. */
static _Thread_local cudnnBackendDescriptor_t stopped_plan;

static void *open_library(const char *folder, size_t length, const char *name) {
  char path[SIM_PATH];
  snprintf(path, sizeof path, "%.*s/%s", (int)length, folder, name);
  void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (!library) sim_fail("%s", dlerror());
  return library;
}

static void find(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  if (!address) sim_fail("the real cuDNN has no %s", name);
  memcpy(function, (const void *)&address, sizeof address);
}

/* cuDNN asks for these by name alone, and gets those that are already loaded. The driver's stub
 * goes by the driver's name. */
static void load_dependencies(const char *cudnn) {
  static const char *const toolkit[] = {"stubs/libcuda.so", "libnvrtc-builtins.so.13.0",
                                        "libnvrtc.so.13", "libcublasLt.so.13"};
  static const char *const parts[] = {"libcudnn_graph.so.9", "libcudnn_engines_precompiled.so.9",
                                      "libcudnn_engines_runtime_compiled.so.9",
                                      "libcudnn_heuristic.so.9"};
  const char *slash = strrchr(cudnn, '/');
  if (!slash) sim_fail("SIMULATOR_REAL_CUDNN must be a path");
  for (size_t i = 0; i < SIM_COUNT(toolkit); i++)
    open_library(SIMULATOR_TOOLKIT, strlen(SIMULATOR_TOOLKIT), toolkit[i]);
  for (size_t i = 0; i < SIM_COUNT(parts); i++)
    open_library(cudnn, (size_t)(slash - cudnn), parts[i]);
}

static void load(void) {
  const char *path = sim_real_cudnn();
  load_dependencies(path);
  void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (!library) sim_fail("%s", dlerror());
  find(library, "cudnnBackendCreateDescriptor", (void *)&real.create);
  find(library, "cudnnBackendDestroyDescriptor", (void *)&real.destroy);
  find(library, "cudnnBackendSetAttribute", (void *)&real.set);
  find(library, "cudnnBackendGetAttribute", (void *)&real.get);
  find(library, "cudnnBackendFinalize", (void *)&real.finalize);
  find(library, "cudnnGetLastErrorString", (void *)&real.explain);
  if (real.create(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &real.properties) ||
      real.set(real.properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
               sizeof h100 - 1, h100) ||
      real.finalize(real.properties))
    sim_fail("the real cuDNN rejects the description of an H100");
}

/* Each real call lies between enter and leave. What it leaks is not ours to report. */
static void enter(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
#if SIMULATOR_SANITIZE
  __lsan_disable();
#endif
  pthread_once(&once, load);
}

static cudnnStatus_t leave(cudnnStatus_t status) {
  if (status) {
    char reason[1024] = "";
    real.explain(reason, sizeof reason);
    dnn_refuse(status, "%s", reason);
  }
#if SIMULATOR_SANITIZE
  __lsan_enable();
#endif
  return status;
}

cudnnStatus_t dnn_real_create(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t *out) {
  enter();
  cudnnStatus_t status = real.create(kind, out);
  bool plan = kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  if (!status && (plan || kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)) {
    cudnnBackendAttributeName_t name =
        plan ? CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP : CUDNN_ATTR_ENGINEHEUR_DEVICEPROP;
    status = real.set(*out, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (void *)&real.properties);
  }
  return leave(status);
}

cudnnStatus_t dnn_real_destroy(cudnnBackendDescriptor_t descriptor) {
  if (descriptor == stopped_plan) stopped_plan = NULL;
  enter();
  return leave(real.destroy(descriptor));
}

cudnnStatus_t dnn_real_set(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type, int64_t count, const void *values) {
  if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
  enter();
  return leave(real.set(descriptor, name, type, count, values));
}

cudnnStatus_t dnn_real_get(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type, int64_t room, int64_t *count,
                           void *values) {
  enter();
  cudnnStatus_t status = leave(real.get(descriptor, name, type, room, count, values));
  if (!status || descriptor != stopped_plan || name != CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
    return status;
  if (count) *count = 1;
  if (room) *(int64_t *)values = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t dnn_real_finalize(cudnnBackendDescriptor_t descriptor) {
  enter();
  cudnnStatus_t status = leave(real.finalize(descriptor));
  if (status != CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER) return status;
  char reason[1024];
  cudnnGetLastErrorString(reason, sizeof reason);
  if (!strstr(reason, "cuLibraryLoadData")) return dnn_refuse(status, "%s", reason);
  stopped_plan = descriptor;
  return CUDNN_STATUS_SUCCESS;
}
