// Launches a list of kernels: one by one, or as a CUDA graph once the same kernels keep coming.
// A graph serves any addresses and sizes, since the nodes whose arguments differ are updated.
#include <pthread.h>
#include <stdlib.h>

enum { FEWEST_REPLAYED = 4, MOST_REPLAYED = 8192, CALLS_BEFORE_A_GRAPH = 2, MOST_GRAPHS = 16 };

// Each launch is its kernel's number, its count of blocks, and its arguments.
struct Launches {
  int64_t* words;
  int64_t size, room, count;
};

static int64_t words_of(const int64_t* launch) { return 2 + kernel_of(launch[0]).arguments; }

static cudaError_t append(Launches& list, int64_t number, int64_t blocks, const int64_t* arguments) {
  const int64_t count = words_of(&number);
  if (list.size + count > list.room) {
    int64_t* larger = (int64_t*)realloc(list.words, 8 * (2 * list.room + MOST_ARGUMENTS + 2));
    if (!larger) return cudaErrorMemoryAllocation;
    list.words = larger, list.room = 2 * list.room + MOST_ARGUMENTS + 2;
  }
  int64_t* launch = list.words + list.size;
  launch[0] = number, launch[1] = blocks, memcpy(launch + 2, arguments, 8 * (count - 2));
  list.size += count, list.count++;
  return cudaSuccess;
}

// One launch, as CUDA takes it.
struct Parameters : cudaKernelNodeParams {
  void* pointers[MOST_ARGUMENTS + 1];

  Parameters(int64_t number, int64_t blocks, const int64_t* arguments) : cudaKernelNodeParams() {
    const Kernel& kernel = kernel_of(number);
    for (int at = 0; at < kernel.arguments; at++) pointers[at] = (void*)(arguments + at);
    pointers[kernel.arguments] = nullptr;  // the simulator counts up to it
    func = (void*)kernel.function, kernelParams = pointers, sharedMemBytes = kernel.shared_bytes;
    gridDim = dim3(blocks), blockDim = dim3(BLOCK_THREADS);
    // Each device must be asked for more than this. If it refuses, the launch fails.
    if (sharedMemBytes > 48 << 10) cudaFuncSetAttribute(func, cudaFuncAttributeMaxDynamicSharedMemorySize, sharedMemBytes);
  }
  explicit Parameters(const int64_t* launch) : Parameters(launch[0], launch[1], launch + 2) {}

  cudaError_t launch(cudaStream_t stream) {
    return cudaLaunchKernel(func, gridDim, blockDim, kernelParams, sharedMemBytes, stream);
  }
};

static cudaError_t launch_each(const Launches& list, cudaStream_t stream) {
  for (const int64_t* launch = list.words; launch < list.words + list.size; launch += words_of(launch))
    if (cudaError_t error = Parameters(launch).launch(stream)) return error;
  return cudaSuccess;
}

// Launches of one graph never overlap, so each stream has its own.
struct Replay {
  Launches launches;  // those that the graph holds now
  int64_t device, calls, last_use;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  cudaGraphNode_t* nodes;
};
static Replay replays[MOST_GRAPHS];
static int64_t uses_of_replays;
static pthread_mutex_t replay_lock = PTHREAD_MUTEX_INITIALIZER;

// Within this scope, making or destroying a graph does not spoil a capture that is under way.
struct BesideCaptures {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

static void forget(Replay& replay) {
  if (replay.graph) {
    const BesideCaptures scope;
    if (replay.runnable) cudaGraphExecDestroy(replay.runnable);  // CUDA lets it finish first
    cudaGraphDestroy(replay.graph);
  }
  free(replay.launches.words), free(replay.nodes);
  replay = {};
}

static void forget_replays() {
  pthread_mutex_lock(&replay_lock);
  for (Replay& each : replays) forget(each);
  pthread_mutex_unlock(&replay_lock);
}

static bool have_same_kernels(const Launches& a, const Launches& b) {
  if (a.size != b.size) return false;
  for (int64_t at = 0; at < a.size; at += words_of(a.words + at))
    if (a.words[at] != b.words[at]) return false;
  return true;
}

static cudaError_t build(Replay& replay, const Launches& list) {
  const BesideCaptures scope;
  memcpy(replay.launches.words, list.words, 8 * list.size);
  cudaGraphNode_t* nodes = replay.nodes = (cudaGraphNode_t*)malloc(list.count * sizeof *nodes);
  if (!nodes) return cudaErrorMemoryAllocation;
  if (cudaError_t error = cudaGraphCreate(&replay.graph, 0)) return error;
  const int64_t* launch = list.words;
  for (int64_t at = 0; at < list.count; at++, launch += words_of(launch)) {
    const Parameters parameters(launch);
    const cudaGraphNode_t* before = at ? nodes + at - 1 : nullptr;
    if (cudaError_t error = cudaGraphAddKernelNode(nodes + at, replay.graph, before, at > 0, &parameters)) return error;
  }
  return cudaGraphInstantiateWithFlags(&replay.runnable, replay.graph, 0);
}

// Launches that are queued already keep the arguments that they had.
static cudaError_t update(Replay& replay, const Launches& list) {
  for (int64_t node = 0, at = 0; node < list.count; node++, at += words_of(list.words + at)) {
    const size_t bytes = 8 * words_of(list.words + at);
    if (!memcmp(replay.launches.words + at, list.words + at, bytes)) continue;
    memcpy(replay.launches.words + at, list.words + at, bytes);
    const Parameters parameters(list.words + at);
    if (cudaError_t error = cudaGraphExecKernelNodeSetParams(replay.runnable, replay.nodes[node], &parameters)) return error;
  }
  return cudaSuccess;
}

// Finds the entry for these kernels, or makes one in place of the least recently used.
static Replay* replay_for(const Launches& list, int64_t device, cudaStream_t stream) {
  Replay* oldest = replays;
  for (Replay& each : replays) {
    if (each.device == device && each.stream == stream && have_same_kernels(each.launches, list)) return &each;
    if (each.last_use < oldest->last_use) oldest = &each;
  }
  forget(*oldest);
  int64_t* words = (int64_t*)malloc(8 * list.size);
  if (!words) return nullptr;
  oldest->launches = {(int64_t*)memcpy(words, list.words, 8 * list.size), list.size, list.size, list.count};
  oldest->device = device, oldest->stream = stream;
  return oldest;
}

static cudaError_t replay(const Launches& list, int64_t device, cudaStream_t stream) {
  if (list.count < FEWEST_REPLAYED) return launch_each(list, stream);
  pthread_mutex_lock(&replay_lock);
  Replay* found = replay_for(list, device, stream);
  if (found) found->last_use = ++uses_of_replays;
  const bool has_graph = found && ++found->calls > CALLS_BEFORE_A_GRAPH;
  cudaError_t error = cudaSuccess;
  if (has_graph) {
    error = found->runnable ? update(*found, list) : build(*found, list);
    if (!error) error = cudaGraphLaunch(found->runnable, stream);
    if (error) forget(*found);
  }
  pthread_mutex_unlock(&replay_lock);
  return has_graph ? error : launch_each(list, stream);
}
