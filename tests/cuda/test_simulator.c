/* The simulated device must compute what the vendors define, and expose the mistakes it is for. */
#include <cublasLt.h>
#include <cudnn_graph.h>
#include <math.h>
#include <nccl.h>
#include <nvrtc.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#define OK(call) assert_int_equal(call, 0)
#define SET(descriptor, name, type, count, values)                                                 \
  OK(cudnnBackendSetAttribute(descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count,             \
                              (const void *)(values)))
#define LINK(descriptor, name, child)                                                              \
  SET(descriptor, name, BACKEND_DESCRIPTOR, 1, &(cudnnBackendDescriptor_t){child})
#define NEW(kind) new_descriptor(CUDNN_BACKEND_##kind##_DESCRIPTOR)

enum { FLOATS = 4096, BYTES = FLOATS * 4 };

static cudaStream_t stream, urgent;
static cudaEvent_t event;
static float *device, *pinned;
static cudnnBackendDescriptor_t descriptors[64];
static int descriptor_count;

static int set_up(void **state) {
  OK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  OK(cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, -5));
  OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  OK(cudaMalloc((void **)&device, BYTES));
  OK(cudaHostAlloc((void **)&pinned, BYTES, 0));
  return 0;
}

static int tear_down(void **state) {
  while (descriptor_count)
    OK(cudnnBackendDestroyDescriptor(descriptors[--descriptor_count]));
  OK(cudaFree(device));
  OK(cudaFreeHost(pinned));
  OK(cudaEventDestroy(event));
  OK(cudaStreamDestroy(stream));
  OK(cudaStreamDestroy(urgent));
  return unsetenv("SIMULATOR_PLANT") | unsetenv("SIMULATOR_REAL_CUDNN");
}

static void copy(void *to, const void *from, size_t floats, cudaStream_t on) {
  OK(cudaMemcpyAsync(to, from, floats * sizeof(float), cudaMemcpyDefault, on));
}

static bool holds(const float *on_device, const float *expected, size_t count) {
  float found[16];
  copy(found, on_device, count, stream);
  for (size_t i = 0; i < count; i++)
    if (found[i] != expected[i]) return false;
  return true;
}

/* Runs `misuse` in a child, which must die of `number` having said `complaint`. */
static void assert_dies(void (*misuse)(void), int number, const char *complaint) {
  int ends[2], status;
  OK(pipe(ends));
  pid_t child = fork();
  if (child == 0) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(number, SIG_DFL);
    dup2(ends[1], STDERR_FILENO);
    misuse();
    _exit(0);
  }
  close(ends[1]);
  assert_int_equal(waitpid(child, &status, 0), child);
  char said[512] = "";
  assert_true(read(ends[0], said, sizeof said - 1) >= 0);
  close(ends[0]);
  assert_true(WIFSIGNALED(status) && WTERMSIG(status) == number);
  assert_non_null(strstr(said, complaint));
}

static void read_device_memory(void) {
  pinned[0] = *(volatile float *)device;
}

static void use_another_device(void) {
  cudaSetDevice(1);
  cudaStreamQuery(stream);
}

static void memory_is_guarded_and_work_deferred(void **state) {
  pinned[0] = 1;
  copy(pinned, device, 1, stream);
  assert_true(pinned[0] == 1);
  OK(cudaStreamQuery(stream));
  assert_true(isnan(pinned[0]));
  assert_dies(read_device_memory, SIGSEGV, "");
  assert_dies(use_another_device, SIGABRT, "a stream belongs to device 0");
  void *large, *excess;
  OK(cudaMalloc(&large, (size_t)60 << 30));
  assert_int_equal(cudaMalloc(&excess, (size_t)30 << 30), cudaErrorMemoryAllocation);
  OK(cudaFree(large));
}

static void relay(void) {
  OK(cudaEventRecord(event, stream));
  OK(cudaStreamWaitEvent(urgent, event, 0));
  copy(device, pinned, 1, stream);
  OK(cudaEventRecord(event, stream));
  OK(cudaStreamWaitEvent(urgent, event, 0));
  copy(pinned + 1, device, 1, urgent);
  OK(cudaEventRecord(event, urgent));
  OK(cudaStreamWaitEvent(stream, event, 0));
}

static int wrong_relays(bool replayed) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  relay();
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&replay, graph, 0));
  OK(cudaGraphDestroy(graph));
  int wrong = 0;
  for (int step = 0; step < 4; step++) {
    pinned[0] = (float)step;
    if (replayed) OK(cudaGraphLaunch(replay, stream));
    if (!replayed) relay();
    OK(cudaStreamSynchronize(stream));
    wrong += pinned[1] != pinned[0];
  }
  OK(cudaGraphExecDestroy(replay));
  return wrong;
}

static void a_missing_wait_shows(void **state) {
  assert_int_equal(wrong_relays(false) + wrong_relays(true), 0);
  setenv("SIMULATOR_PLANT", "missing-wait", 1);
  assert_true(wrong_relays(false) > 0);
  assert_true(wrong_relays(true) > 0);
}

static void captures_are_strict(void **state) {
  cudaGraph_t graph;
  OK(cudaEventRecord(event, urgent));
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  assert_int_equal(cudaStreamWaitEvent(stream, event, 0), cudaErrorStreamCaptureIsolation);
  assert_int_equal(cudaStreamQuery(urgent), cudaErrorStreamCaptureUnsupported);
  assert_int_equal(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  OK(cudaEventRecord(event, stream));
  OK(cudaStreamWaitEvent(urgent, event, 0));
  copy(device, pinned, 1, urgent);
  assert_int_equal(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureUnjoined);
}

static const char source[] =
    "struct lk_arguments { void *operands[1]; int flaw; };\n"
    "template <typename T> __device__ T total(T x, int flaw) {\n"
    "  __shared__ T parts[8];\n"
    "  if (flaw == 2 && threadIdx.x == 5) return 0;\n"
    "  for (int i = 16; i; i /= 2) x += __shfl_xor_sync(~0u, x, i);\n"
    "  if (flaw != 3 || blockIdx.y == 0) parts[threadIdx.x / 32] = x;\n"
    "  if (threadIdx.x >= 200) return 0;\n"
    "  if (flaw != 1) __syncthreads();\n"
    "  x = 0;\n"
    "  for (T part : parts) x += part;\n"
    "  return x;\n"
    "}\n"
    "extern \"C\" __global__ void sum(const __grid_constant__ lk_arguments a) {\n"
    "  float x = total(lk_from_f16(lk_to_f16(sqrt(threadIdx.x * 1.f * threadIdx.x))), a.flaw);\n"
    "  if (threadIdx.x == 100) ((float *)a.operands[0])[blockIdx.y] = x;\n"
    "}\n";

static bool kernel_sums(int flaw) {
  nvrtcProgram program;
  _Alignas(8) char cubin[2048];
  OK(nvrtcCreateProgram(&program, source, "sum.cu", 0, NULL, NULL));
  OK(nvrtcCompileProgram(program, 1, (const char *[]){"--gpu-architecture=sm_90"}));
  OK(nvrtcGetCUBIN(program, cubin));
  OK(nvrtcDestroyProgram(&program));
  cudaLibrary_t library;
  cudaKernel_t kernel;
  OK(cudaLibraryLoadData(&library, cubin, NULL, NULL, 0, NULL, NULL, 0));
  OK(cudaLibraryGetKernel(&kernel, library, "sum"));
  struct {
    void *out;
    int flaw;
  } arguments = {device, flaw};
  void *list[] = {&arguments};
  dim3 threads = {256, 1, 1};
  assert_int_equal(cudaLaunchKernel(kernel, (dim3){0, 1, 1}, threads, list, 0, stream),
                   cudaErrorInvalidConfiguration);
  OK(cudaLaunchKernel(kernel, (dim3){1, 2, 1}, threads, list, 0, stream));
  bool right = holds(device, (float[]){32640, 32640}, 2);
  OK(cudaLibraryUnload(library));
  return right;
}

static void shuffle_without_a_lane(void) {
  kernel_sums(2);
}

static void kernels_need_their_barriers(void **state) {
  for (int launch = 0; launch < 4; launch++) {
    assert_true(kernel_sums(0));
    assert_false(kernel_sums(1));
    assert_false(kernel_sums(3)); /* It counts on shared memory from another block. */
  }
  assert_dies(shuffle_without_a_lane, SIGABRT, "a shuffle lacks a lane");
}

/* A is 2 by 2 with a padded ld. The product is A transposed, times A, plus a bias. */
static bool product_is_right(void) {
  copy(device, (float[]){1, 2, 99, 3, 4, 99, 99, 99, 10, 20}, 10, stream);
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t how;
  cublasLtMatrixLayout_t a, d;
  cublasLtMatmulPreference_t preference;
  OK(cublasLtCreate(&handle));
  OK(cublasLtMatmulDescCreate(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  OK(cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_TRANSA, &(int){CUBLAS_OP_T}, 4));
  int epilogue = CUBLASLT_EPILOGUE_BIAS;
  OK(cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4));
  float *bias = device + 8, *out = device + 64;
  OK(cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_BIAS_POINTER, (void *)&bias, 8));
  OK(cublasLtMatrixLayoutCreate(&a, CUDA_R_32F, 2, 2, 3));
  OK(cublasLtMatrixLayoutCreate(&d, CUDA_R_32F, 2, 2, 2));
  OK(cublasLtMatmulPreferenceCreate(&preference));
  cublasLtMatmulHeuristicResult_t found;
  OK(cublasLtMatmulAlgoGetHeuristic(handle, how, a, a, d, d, preference, 1, &found, &(int){0}));
  OK(cublasLtMatmul(handle, how, &(float){1}, device, a, device, a, &(float){0}, out, d, out, d,
                    &found.algo, NULL, 0, stream));
  OK(cublasLtMatmulPreferenceDestroy(preference));
  OK(cublasLtMatrixLayoutDestroy(a));
  OK(cublasLtMatrixLayoutDestroy(d));
  OK(cublasLtMatmulDescDestroy(how));
  OK(cublasLtDestroy(handle));
  return holds(out, (float[]){15, 31, 21, 45}, 4);
}

static void a_wrong_leading_dimension_shows(void **state) {
  assert_true(product_is_right());
  setenv("SIMULATOR_PLANT", "leading-dimension", 1);
  assert_false(product_is_right());
}

static cudnnBackendDescriptor_t new_descriptor(cudnnBackendDescriptorType_t kind) {
  OK(cudnnBackendCreateDescriptor(kind, &descriptors[descriptor_count]));
  return descriptors[descriptor_count++];
}

static cudnnBackendDescriptor_t finalized(cudnnBackendDescriptor_t descriptor) {
  OK(cudnnBackendFinalize(descriptor));
  return descriptor;
}

static cudnnBackendDescriptor_t square(int64_t id, int64_t side) {
  cudnnBackendDescriptor_t tensor = NEW(TENSOR);
  int64_t dims[] = {1, 1, side, side}, strides[] = {side * side, 1, side, 1};
  SET(tensor, TENSOR_UNIQUE_ID, INT64, 1, &id);
  SET(tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &(int){CUDNN_DATA_FLOAT});
  SET(tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){16});
  SET(tensor, TENSOR_DIMENSIONS, INT64, 4, dims);
  SET(tensor, TENSOR_STRIDES, INT64, 4, strides);
  return finalized(tensor);
}

/* Of a 3 by 3 image with a 2 by 2 filter; not yet finalized. */
static cudnnBackendDescriptor_t convolution(int64_t output_side) {
  cudnnBackendDescriptor_t window = NEW(CONVOLUTION), op = NEW(OPERATION_CONVOLUTION_FORWARD);
  int64_t zeros[] = {0, 0}, ones[] = {1, 1};
  SET(window, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(int){CUDNN_DATA_FLOAT});
  SET(window, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &(int){CUDNN_CROSS_CORRELATION});
  SET(window, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &(int64_t){2});
  SET(window, CONVOLUTION_PRE_PADDINGS, INT64, 2, zeros);
  SET(window, CONVOLUTION_POST_PADDINGS, INT64, 2, zeros);
  SET(window, CONVOLUTION_FILTER_STRIDES, INT64, 2, ones);
  SET(window, CONVOLUTION_DILATIONS, INT64, 2, ones);
  LINK(op, OPERATION_CONVOLUTION_FORWARD_CONV_DESC, finalized(window));
  LINK(op, OPERATION_CONVOLUTION_FORWARD_X, square(1, 3));
  LINK(op, OPERATION_CONVOLUTION_FORWARD_W, square(2, 2));
  LINK(op, OPERATION_CONVOLUTION_FORWARD_Y, square(3, output_side));
  SET(op, OPERATION_CONVOLUTION_FORWARD_ALPHA, FLOAT, 1, &(float){1});
  SET(op, OPERATION_CONVOLUTION_FORWARD_BETA, FLOAT, 1, &(float){0});
  return op;
}

/* Returns how many of the first four engines yield a plan. */
static int plan_convolution(cudnnHandle_t handle, cudnnBackendDescriptor_t plans[4]) {
  assert_int_not_equal(cudnnBackendFinalize(convolution(3)), CUDNN_STATUS_SUCCESS);
  cudnnBackendDescriptor_t graph = NEW(OPERATIONGRAPH), heuristic = NEW(ENGINEHEUR), configs[4];
  SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, 1, &handle);
  LINK(graph, OPERATIONGRAPH_OPS, finalized(convolution(2)));
  LINK(heuristic, ENGINEHEUR_OPERATION_GRAPH, finalized(graph));
  SET(heuristic, ENGINEHEUR_MODE, HEUR_MODE, 1, &(int){CUDNN_HEUR_MODE_A});
  for (int i = 0; i < 4; i++)
    configs[i] = NEW(ENGINECFG);
  int64_t offered;
  OK(cudnnBackendGetAttribute(finalized(heuristic), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                              CUDNN_TYPE_BACKEND_DESCRIPTOR, 4, &offered, (void *)configs));
  int count = 0;
  for (int i = 0; i < offered; i++) {
    plans[count] = NEW(EXECUTION_PLAN);
    SET(plans[count], EXECUTION_PLAN_HANDLE, HANDLE, 1, &handle);
    LINK(plans[count], EXECUTION_PLAN_ENGINE_CONFIG, configs[i]);
    count += cudnnBackendFinalize(plans[count]) == CUDNN_STATUS_SUCCESS;
  }
  return count;
}

static void only_the_plain_engine_is_exact(void **state) {
  cudnnHandle_t handle;
  OK(cudnnCreate(&handle));
  OK(cudnnSetStream(handle, stream));
  cudnnBackendDescriptor_t plans[4] = {NULL}, pack = NEW(VARIANT_PACK);
  assert_int_equal(plan_convolution(handle, plans), 3);
  copy(device, (float[]){4097, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0, 1, 0, 0, 10}, 16, stream);
  int64_t ids[] = {1, 2, 3};
  void *pointers[] = {device, device + 12, device + 16}, *workspace = device + 64;
  SET(pack, VARIANT_PACK_UNIQUE_IDS, INT64, 3, ids);
  SET(pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, 3, pointers);
  SET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace);
  finalized(pack);
  for (int i = 0; i < 3; i++) {
    OK(cudnnBackendExecute(handle, plans[i], pack));
    assert_int_equal(holds(device + 16, (float[]){4147, 62, 84, 95}, 4), i == 2);
  }
  OK(cudnnDestroy(handle));
}

static void the_real_cudnn_plans_a_convolution(void **state) {
  setenv("SIMULATOR_REAL_CUDNN", REAL_CUDNN, 1);
  cudnnHandle_t handle;
  OK(cudnnCreate(&handle));
  cudnnBackendDescriptor_t plans[4] = {NULL};
  assert_true(plan_convolution(handle, plans) > 0);
  int64_t bytes = -1;
  OK(cudnnBackendGetAttribute(plans[0], CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64,
                              1, NULL, &bytes));
  assert_true(bytes >= 0);
  OK(cudnnDestroy(handle));
}

typedef struct {
  ncclUniqueId id;
  int rank, device;
  ncclResult_t joined;
  float values[2];
  cudaError_t alone;
} member;

static void *take_part(void *argument) {
  member *m = argument;
  ncclComm_t comm;
  cudaSetDevice(m->device);
  m->joined = ncclCommInitRank(&comm, 2, m->id, m->rank);
  if (m->joined) return NULL;
  cudaStream_t own;
  float *data;
  cudaStreamCreateWithPriority(&own, cudaStreamNonBlocking, 0);
  cudaMalloc((void **)&data, sizeof m->values);
  cudaMemcpyAsync(data, m->values, sizeof m->values, cudaMemcpyDefault, own);
  ncclReduceScatter(data, data + m->rank, 1, ncclFloat32, ncclSum, comm, own);
  ncclAllGather(data + m->rank, data, 1, ncclFloat32, comm, own);
  ncclAllReduce(data, data, 2, ncclFloat32, ncclSum, comm, own);
  cudaMemcpyAsync(m->values, data, sizeof m->values, cudaMemcpyDefault, own);
  if (m->rank == 0) ncclAllReduce(data, data, 2, ncclFloat32, ncclSum, comm, own);
  m->alone = cudaStreamQuery(own);
  ncclCommAbort(comm);
  cudaFree(data);
  cudaStreamDestroy(own);
  return NULL;
}

static void run_pair(member pair[2]) {
  OK(ncclGetUniqueId(&pair[0].id));
  pair[1].id = pair[0].id;
  pthread_t peer;
  OK(pthread_create(&peer, NULL, take_part, &pair[1]));
  take_part(&pair[0]);
  OK(pthread_join(peer, NULL));
}

static void ranks_meet_on_distinct_devices(void **state) {
  member pair[] = {{.values = {1, 2}}, {.rank = 1, .device = 1, .values = {10, 20}}};
  run_pair(pair);
  for (int i = 0; i < 2; i++)
    assert_true(pair[i].values[0] == 22 && pair[i].values[1] == 44);
  assert_int_equal(pair[0].alone, cudaErrorNotReady);
  pair[1].device = 0;
  run_pair(pair);
  assert_true(pair[0].joined == ncclInvalidUsage && pair[1].joined == ncclInvalidUsage);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  setenv("SIMULATOR_FOLDER", WORK_FOLDER, 1);
  const struct CMUnitTest tests[] = {
      TEST(memory_is_guarded_and_work_deferred),
      TEST(a_missing_wait_shows),
      TEST(captures_are_strict),
      TEST(kernels_need_their_barriers),
      TEST(a_wrong_leading_dimension_shows),
      TEST(only_the_plain_engine_is_exact),
      TEST(ranks_meet_on_distinct_devices),
      TEST(the_real_cudnn_plans_a_convolution),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
