// Runs qcompile's .qcm files, of every format version, from C99 or C++ on Linux. Link with
// -ldl -pthread. A strict -std=c99 or -std=c11 also needs -D_DEFAULT_SOURCE.
#ifndef QCOMPILE_H
#define QCOMPILE_H
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

// Dense, with `shape` from the outermost axis in memory to the innermost. `order` tells which of
// the model's own axes each of those is: 0, 1, 2, ... unless it was compiled for, say, channels-last.
typedef struct {
  const char *name, *dtype;
  int64_t element_bytes, rank, shape[32], order[32];
  void* data;
} qcm_tensor;
// In a description, a size of -1 is symbolic and `data` is NULL.
typedef struct {
  const char* target;
  int input_count, output_count;
  const qcm_tensor *inputs, *outputs;
} qcm_description;
typedef struct qcm_model qcm_model;

// Gives NULL on failure. With 0 threads it takes OMP_NUM_THREADS, or else one for each core that the
// process may use, within its CPU quota.
static inline qcm_model* qcm_load(const char* path, int threads);
// The same, but processes share the file's weights, and nothing may write into it meanwhile.
static inline qcm_model* qcm_map(const char* path, int threads);
static inline const qcm_description* qcm_describe(const qcm_model* model);
// Reads each input's rank, shape and data. Gives 0 and fills `outputs`, whose `data` the caller
// must free(); or gives -1 and changes nothing. Any number of threads may call it at once.
static inline int qcm_run(qcm_model* model, const qcm_tensor* inputs, qcm_tensor* outputs);
static inline void qcm_free(qcm_model* model);
// Why this thread's last call failed.
static inline const char* qcm_error(void);

// A text of a decoder, with its cache. One thread may use it at a time, and the model must outlive it.
typedef struct qcm_sequence qcm_sequence;
static inline qcm_sequence* qcm_sequence_new(qcm_model* decoder);
// Adds the tokens. Gives 0 and fills `logits` with the floats after the last, whose `data` the caller
// must free(); or gives -1 and changes nothing.
static inline int qcm_step(qcm_sequence* sequence, const int64_t* tokens, int64_t count, qcm_tensor* logits);
// Forgets all but the first `length` tokens.
static inline int qcm_sequence_reset(qcm_sequence* sequence, int64_t length);
static inline void qcm_sequence_free(qcm_sequence* sequence);

static inline size_t qcm_bytes(const qcm_tensor* tensor) {
  size_t size = (size_t)tensor->element_bytes;
  for (int axis = 0; axis < tensor->rank; axis++) size *= (size_t)tensor->shape[axis];
  return size;
}

// Names that end in an underscore are private. These two are weak, so that all the files of a
// program share one message and one pool of threads.
__attribute__((weak)) __thread char qcm_message_[512];
__attribute__((weak)) void* qcm_pool_library_;

typedef int32_t qcm_entry_(int64_t* table, int64_t stage);
typedef struct { int64_t size_words, arena_slot, stages, inputs, outputs; } qcm_counts_;
// One of the code's buffers. `words` are its element's bytes, its rank and its dimensions.
typedef struct { const int64_t* words; int leaf, target; char* state; } qcm_buffer_;
typedef struct { int buffer; int64_t slot; } qcm_place_;  // a buffer, or else a slot of the size table
struct qcm_model {
  qcm_description description;
  char *file, *manifest, *weights;
  size_t file_bytes;
  qcm_counts_ counts;
  qcm_tensor* tensors;  // the inputs, and then the outputs
  qcm_place_* places;
  qcm_buffer_* buffers;
  int tensor_count, seeds, has_state;
  void *library, *spare_arena, *parallel, *thread_number;
  qcm_entry_ *derive, *run;
  int64_t threads, calls;
  pthread_mutex_t state_lock;
};

static inline const qcm_description* qcm_describe(const qcm_model* model) { return &model->description; }
static inline const char* qcm_error(void) { return qcm_message_; }
static inline int qcm_failed_(int length) { return (void)length, -1; }
#define qcm_fail_(...) qcm_failed_(snprintf(qcm_message_, sizeof qcm_message_, __VA_ARGS__))

// Just enough JSON for a manifest, which Python wrote in ASCII. What is absent is "".
static inline const char* qcm_skip_(const char* at) {  // to the next key or value at this depth
  for (int depth = 0; *at && (depth || !strchr(",:]}", *at)); at += *at != 0) {
    depth += !!strchr("[{", *at) - !!strchr("]}", *at);
    if (*at == '"') while (*++at && *at != '"') at += *at == '\\' && at[1];
  }
  return *at == ',' || *at == ':' ? at + 1 + strspn(at + 1, " ") : "";
}
static inline const char* qcm_item_(const char* list, int64_t index) {
  const char* at = *list && !strchr("]}", list[1]) ? list + 1 : "";
  while (index-- > 0) at = qcm_skip_(at);
  return at;
}
static inline int qcm_is_(const char* at, const char* text) {
  return *at == '"' && !strncmp(at + 1, text, strlen(text)) && at[1 + strlen(text)] == '"';
}
static inline const char* qcm_get_(const char* object, const char* key) {
  const char* at = qcm_item_(object, 0);
  while (*at && !qcm_is_(at, key)) at = qcm_skip_(qcm_skip_(at));
  return qcm_skip_(at);
}
static inline char* qcm_text_(const char* at) {  // as UTF-8, in new memory
  const char *end = at + (*at == '"'), *letters = "bfnrt", *found;
  while (*end && *end != '"') end += 1 + (*end == '\\' && end[1]);
  char *text = (char*)calloc(end - at + 1, 1), *out = text;
  for (unsigned code, low; text && ++at < end;) {
    if (*at != '\\') *out++ = *at;
    else if (sscanf(++at, "u%4x", &code) != 1) *out++ = (found = strchr(letters, *at)) ? "\b\f\n\r\t"[found - letters] : *at;
    else {
      at += 4;
      if (code >> 10 == 0x36 && sscanf(at + 1, "\\u%4x", &low) == 1) code = (code << 10) + low - 0x35FDC00, at += 6;
      int rest = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF);
      for (*out++ = (char)((rest ? 0xFF80 >> rest : 0) | code >> 6 * rest); rest--;) *out++ = (char)(0x80 | (code >> 6 * rest & 63));
    }
  }
  return text;
}

static inline uint32_t qcm_checksum_(const uint8_t* data, size_t size) {  // CRC-32, eight bytes at a time
  uint32_t table[8][256], sum = ~0u;
  for (uint32_t byte = 0, value, bit; byte < 256; byte++)
    for (value = byte, bit = 0; bit < 64; bit++) table[bit / 8][byte] = value = value >> 1 ^ (value & 1) * 0xEDB88320;
  for (size_t at = 0; at < size;) {
    if (at == 12) at = 16;  // the checksum's own place
    if (at < 16 || at + 8 > size) sum = sum >> 8 ^ table[0][(sum ^ data[at++]) & 255];
    else {
      const uint64_t word = *(const uint64_t*)(const void*)(data + at) ^ sum;
      sum = 0, at += 8;
      for (int byte = 0; byte < 8; byte++) sum ^= table[7 - byte][word >> 8 * byte & 255];
    }
  }
  return ~sum;
}

static inline int qcm_cpu_has_(const char* feature) {
#ifdef __aarch64__
  if (!strcmp(feature, "aarch64")) return 1;
  if (!strcmp(feature, "i8mm")) return getauxval(AT_HWCAP2) >> 13 & 1;
  return !strcmp(feature, "asimddp") && getauxval(AT_HWCAP) >> 20 & 1;
#else
  char word[64];
  int found = !strcmp(feature, "x86_64");
  // Linux lists AMX, but a process must also ask for its registers.
  if (!strcmp(feature, "amx_tile") && syscall(SYS_arch_prctl, 0x1023, 18)) return 0;
  FILE* file = fopen("/proc/cpuinfo", "re");
  while (file && !found && fscanf(file, "%63s", word) == 1) found = !strcmp(word, feature);
  if (file) fclose(file);
  return found;
#endif
}

static inline int qcm_check_cpu_(const char* needs) {
  char word[64];
  for (int at = 0, length; sscanf(needs + at, "%63s%n", word, &length) == 1; at += length)
    if (!qcm_cpu_has_(word)) return qcm_fail_("this CPU runs no target of the model: it lacks %s", word);
  return 0;
}

static inline int qcm_open_library_(qcm_model* m, const char* code, size_t size) {
  const int file = (int)syscall(SYS_memfd_create, "qcompile", 1);
  if (file < 0 || write(file, code, size) != (ssize_t)size) return close(file), qcm_fail_("cannot copy the model's code");
  char path[160];
  // The loader takes a path that it has seen for the same library, so find a spelling that is new.
  // Python's runtime, which may share the process, spells none of its own with this start.
  for (unsigned attempt = 0;; attempt++) {
    char* end = path + sprintf(path, "/proc/self/./fd");
    for (unsigned bits = attempt; bits; bits /= 2) end += sprintf(end, bits % 2 ? "/." : "//");
    sprintf(end, "/%d", file);
    void* known = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (!known) break;
    dlclose(known);
  }
  m->library = dlopen(path, RTLD_NOW);
  close(file);
  if (!m->library) return qcm_fail_("cannot load the model's code: %s", dlerror());
  void* pool = __sync_val_compare_and_swap(&qcm_pool_library_, (void*)0, m->library);
  m->parallel = dlsym(pool ? pool : m->library, "qcompile_parallel");
  m->thread_number = dlsym(pool ? pool : m->library, "qcompile_thread_number");
  *(void**)&m->derive = dlsym(m->library, "qcompile_sizes");
  *(void**)&m->run = dlsym(m->library, "qcompile_run");
  return 0;
}

// Describes a leaf's tensor, or a size if `buffer` is -1. Roles 1 and 2 are a native tensor's parameters.
static inline int qcm_add_(qcm_model* m, const char* leaf, int role, int buffer, int64_t slot) {
  static const char* const parameters[2][3] = {{"", "\"float64\"", "\"int64\""}, {"", "\"float32\"", "\"float32\""}};
  static const int64_t scalar[] = {8, 0};
  const int64_t* words = buffer < 0 ? scalar : m->buffers[buffer].words;
  const int is_float = qcm_is_(qcm_get_(leaf, "scheme"), "per_channel_float");
  m->places[m->tensor_count].buffer = buffer, m->places[m->tensor_count].slot = slot;
  qcm_tensor* x = &m->tensors[m->tensor_count++];
  x->name = qcm_text_(qcm_get_(leaf, "name"));
  x->dtype = qcm_text_(buffer < 0 ? "\"int64\"" : role ? parameters[is_float][role] : qcm_get_(leaf, "dtype"));
  x->element_bytes = words[0], x->rank = words[1];
  for (int axis = 0; axis < x->rank; axis++) {
    x->shape[axis] = words[2 + axis] < 0 ? -1 : words[2 + axis];
    x->order[axis] = role ? 0 : atoi(qcm_item_(qcm_get_(leaf, "order"), axis));
  }
  return x->name && x->dtype ? 0 : qcm_fail_("out of memory");
}

static inline int qcm_roles_(const char* leaf) {
  return !qcm_is_(qcm_get_(leaf, "kind"), "tensor") ? 0 : *qcm_get_(leaf, "scheme") == '"' ? 3 : 1;
}

static inline int qcm_read_signature_(qcm_model* m, const int64_t* words, const char* state) {
  const char *signature = qcm_get_(m->manifest, "signature"), *leaf;
  const int buffers = (int)(m->counts.inputs + m->counts.outputs);
  int buffer = 0, position = 0, failed = 0;
  int64_t slot = 1, size_outputs = 0;
  m->buffers = (qcm_buffer_*)calloc(buffers + 1, sizeof *m->buffers);
  m->tensors = (qcm_tensor*)calloc(buffers + m->counts.arena_slot, sizeof *m->tensors);
  m->places = (qcm_place_*)calloc(buffers + m->counts.arena_slot, sizeof *m->places);
  if (!m->buffers || !m->tensors || !m->places) return qcm_fail_("out of memory");
  for (int at = 0; at < buffers; words += 2 + words[1], at++) m->buffers[at].words = words, m->buffers[at].target = -1;
  for (leaf = qcm_item_(qcm_get_(signature, "inputs"), 0); *leaf; leaf = qcm_skip_(leaf), position++) {
    if (qcm_is_(qcm_get_(leaf, "kind"), "size")) failed |= qcm_add_(m, leaf, 0, -1, slot++);
    for (const char* dim = qcm_item_(qcm_get_(leaf, "shape"), 0); *dim; dim = qcm_skip_(dim)) slot += *dim == '"';
    for (int role = 0; role < qcm_roles_(leaf); role++) m->buffers[buffer].leaf = position, failed |= qcm_add_(m, leaf, role, buffer++, 0);
  }
  m->description.input_count = m->tensor_count;
  for (leaf = qcm_item_(qcm_get_(signature, "state"), 0); *leaf; leaf = qcm_skip_(leaf), position++)
    for (int role = 0; role < qcm_roles_(leaf); role++, buffer++) {
      qcm_buffer_* own = &m->buffers[buffer];
      size_t size = own->words[0];
      for (int axis = 0; axis < own->words[1]; axis++) size *= own->words[2 + axis];
      if (!(own->state = (char*)malloc(size + 1))) return qcm_fail_("out of memory");
      memcpy(own->state, state, size);
      state += size, own->leaf = position;
      if (qcm_is_(qcm_get_(leaf, "name"), "qcompile.seeds")) m->seeds = buffer;
      else m->has_state = 1;
    }
  for (leaf = qcm_item_(qcm_get_(signature, "outputs"), 0); *leaf; leaf = qcm_skip_(leaf)) {
    if (qcm_is_(qcm_get_(leaf, "kind"), "size")) failed |= qcm_add_(m, leaf, 0, -1, size_outputs++);
    for (int role = 0; role < qcm_roles_(leaf); role++) failed |= qcm_add_(m, leaf, role, buffer++, 0);
  }
  for (int at = m->description.input_count; at < m->tensor_count; at++) m->places[at].slot += m->counts.arena_slot - size_outputs;
  for (leaf = qcm_item_(qcm_get_(signature, "updates"), 0); *leaf; leaf = qcm_skip_(leaf))
    for (int at = 0; at < m->counts.inputs; at++)
      if (m->buffers[at].leaf == atoi(qcm_item_(leaf, 0))) m->buffers[buffer++].target = at;
  m->description.output_count = m->tensor_count - m->description.input_count;
  m->description.inputs = m->tensors, m->description.outputs = m->tensors + m->description.input_count;
  return failed;
}

// Brings the whole file into memory, once its header agrees with its size.
static inline int qcm_read_(qcm_model* m, const char* path, int file, int shares) {
  uint64_t head[14];
  uint32_t version;
  if (pread(file, head, sizeof head, 0) != (ssize_t)sizeof head || memcmp(head, "\x89QCM\r\n\x1a\n", 8))
    return qcm_fail_("%s is not a qcompile artifact", path);
  memcpy(&version, head + 1, sizeof version);
  if (version > 4) return qcm_fail_("%s has format version %u; upgrade qcompile.h", path, version);
  const size_t size = version > 1 ? head[3] : head[12] + head[13];
  if (lseek(file, 0, SEEK_END) != (off_t)size) return qcm_fail_("%s is damaged or truncated", path);
  void* block = shares ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0)
                       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return qcm_fail_("out of memory");
  m->file = (char*)block, m->file_bytes = size;
  if (shares) return 0;
  madvise(block, size, MADV_HUGEPAGE);
  for (size_t at = 0; at < size;) {
    const ssize_t count = pread(file, m->file + at, size - at, (off_t)at);
    if (count > 0) at += count;
    else if (!count || errno != EINTR) return qcm_fail_("cannot read all of %s", path);
  }
  return 0;
}

static inline int qcm_open_(qcm_model* m, const char* path, int shares) {
  enum { MANIFEST = 0, CPU = 2, INTERFACE = 4, LIBRARY = 6, STATE = 8, WEIGHTS = 10, TABLE = 12 };
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return qcm_fail_("cannot open %s", path);
  const int failed = qcm_read_(m, path, file, shares);
  close(file);
  if (failed) return failed;
  const void* whole = m->file;
  const uint32_t version = ((const uint32_t*)whole)[2];
  if (((const uint32_t*)whole)[3] != qcm_checksum_((const uint8_t*)whole, m->file_bytes)) return qcm_fail_("%s is damaged", path);
  const uint64_t* table = (const uint64_t*)whole + (version > 1 ? 4 : 2);
  for (uint64_t left = version > 1 ? table[-2] : 1; qcm_check_cpu_(m->file + table[CPU]); table += TABLE)
    if (!--left) return -1;
  m->weights = m->file + table[WEIGHTS];
  if (!(m->manifest = strndup(m->file + table[MANIFEST], table[MANIFEST + 1])) ||
      !(m->description.target = qcm_text_(qcm_get_(qcm_get_(m->manifest, "target"), "name"))))
    return qcm_fail_("out of memory");
  if (!strncmp(m->description.target, "cuda", 4)) return qcm_fail_("%s is for CUDA, and qcompile.h runs only CPU targets", path);
  const int64_t* words = (const int64_t*)whole + table[INTERFACE] / 8;
  memcpy(&m->counts, words, sizeof m->counts);
  return qcm_read_signature_(m, words + 5, m->file + table[STATE]) || qcm_open_library_(m, m->file + table[LIBRARY], table[LIBRARY + 1]);
}

// Reads up to two numbers from the start of a file, and gives their count.
static inline int qcm_numbers_(const char* folder, const char* name, long long* numbers) {
  char path[4352];
  FILE* file = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
  const int count = file ? fscanf(file, "%lld %lld", numbers, numbers + 1) : 0;
  return file ? (fclose(file), count) : 0;
}

static inline int qcm_lists_cpu_(char* names) {  // which commas separate
  for (char *rest, *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
    if (!strcmp(name, "cpu")) return 1;
  return 0;
}

// The folder of the process's control group, in a hierarchy whose `root` is mounted at `folder`.
static inline void qcm_find_group_(const char* process, int is_v1, const char* root, char* folder, size_t size) {
  char line[4352], *names, *path;
  snprintf(line, sizeof line, "%s/cgroup", process);
  FILE* file = fopen(line, "re");
  const size_t skipped = strcmp(root, "/") ? strlen(root) : 0;
  while (file && fgets(line, sizeof line, file)) {
    line[strcspn(line, "\n")] = 0;
    if (!(names = strchr(line, ':')) || !(path = strchr(++names, ':'))) continue;
    *path++ = 0;
    if ((is_v1 ? qcm_lists_cpu_(names) : !*names) && !strncmp(path, root, skipped) && path[skipped] == '/')
      strncat(folder, path + skipped, size - strlen(folder) - 1);
  }
  if (file) fclose(file);
}

// Lowers a count of cores to the quota of the process's control group, and of each above it.
static inline long long qcm_within_quotas_(const char* process, long long cores) {
  char line[4352], root[1024], folder[4096], kind[16], options[1024];
  snprintf(line, sizeof line, "%s/mountinfo", process);
  FILE* file = fopen(line, "re");
  while (file && fgets(line, sizeof line, file)) {
    const char* rest = strstr(line, " - ");
    if (!rest || sscanf(line, "%*s %*s %*s %1023s %1023s", root, folder) != 2 || sscanf(rest, " - %15s %*s %1023s", kind, options) != 2) continue;
    const int is_v1 = !strcmp(kind, "cgroup") && qcm_lists_cpu_(options);
    if (!is_v1 && strcmp(kind, "cgroup2")) continue;
    const size_t top = strlen(folder);
    for (qcm_find_group_(process, is_v1, root, folder, sizeof folder);; *strrchr(folder, '/') = 0) {
      long long x[3] = {0, 0, 0};  // the quota and its period; no limit reads "max" in v2, and -1 in v1
      if (is_v1) qcm_numbers_(folder, "cpu.cfs_quota_us", x), qcm_numbers_(folder, "cpu.cfs_period_us", x + 1);
      else qcm_numbers_(folder, "cpu.max", x);
      if (x[0] > 0 && x[1] > 0 && (x[0] - 1) / x[1] < cores) cores = (x[0] - 1) / x[1] + 1;
      if (strlen(folder) <= top) break;
    }
  }
  return file ? (fclose(file), cores) : cores;
}

// Two threads of one core share its multipliers, so a core counts once, by its first thread.
static inline long long qcm_usable_cores_(const char* process, const char* processors) {
  enum { BITS = 8 * sizeof(long), MOST = 128 * BITS };
  unsigned long cpus[MOST / BITS] = {0}, seen[MOST / BITS] = {0};
  long long cores = 0, first[2];
  char name[64];
  syscall(SYS_sched_getaffinity, 0, sizeof cpus, cpus);
  for (int cpu = 0; cpu < MOST; cpu++) {
    if (!(cpus[cpu / BITS] >> cpu % BITS & 1)) continue;
    snprintf(name, sizeof name, "cpu%d/topology/thread_siblings_list", cpu);
    const int core = qcm_numbers_(processors, name, first) > 0 && *first >= 0 && *first < MOST ? (int)*first : cpu;
    cores += !(seen[core / BITS] >> core % BITS & 1);
    seen[core / BITS] |= 1ul << core % BITS;
  }
  return qcm_within_quotas_(process, cores ? cores : 1);
}

// By the same rules as Python's runtime.
static inline int64_t qcm_threads_(long long asked) {
  const char* stated = getenv("OMP_NUM_THREADS");
  if (asked <= 0 && (!stated || sscanf(stated, "%lld", &asked) != 1)) asked = qcm_usable_cores_("/proc/self", "/sys/devices/system/cpu");
  return asked < 1 ? 1 : asked > 256 ? 256 : asked;
}

static inline qcm_model* qcm_new_(const char* path, int threads, int shares) {
  qcm_model* m = (qcm_model*)calloc(1, sizeof *m);
  if (!m) return qcm_fail_("out of memory"), m;
  m->threads = qcm_threads_(threads), m->seeds = -1;
  pthread_mutex_init(&m->state_lock, NULL);
  return qcm_open_(m, path, shares) ? (qcm_free(m), (qcm_model*)NULL) : m;
}
static inline qcm_model* qcm_load(const char* path, int threads) { return qcm_new_(path, threads, 0); }
static inline qcm_model* qcm_map(const char* path, int threads) { return qcm_new_(path, threads, 1); }

static inline void qcm_free(qcm_model* m) {
  if (!m) return;
  // The library whose pool serves every model must stay loaded.
  if (m->library && m->library != __atomic_load_n(&qcm_pool_library_, __ATOMIC_ACQUIRE)) dlclose(m->library);
  if (m->file) munmap(m->file, m->file_bytes);
  for (int at = 0; at < m->tensor_count; at++) free((void*)m->tensors[at].name), free((void*)m->tensors[at].dtype);
  for (int at = 0; m->buffers && at < m->counts.inputs; at++) free(m->buffers[at].state);
  pthread_mutex_destroy(&m->state_lock);
  free((void*)m->description.target), free(m->manifest), free(m->spare_arena);
  free(m->tensors), free(m->places), free(m->buffers), free(m);
}

static inline int qcm_report_(const qcm_model* m, const int64_t* words, const int64_t* sizes) {
  const char *failure = qcm_item_(qcm_get_(m->manifest, "failures"), words[0] - 1), *kind = qcm_get_(failure, "kind");
  char *text = qcm_text_(qcm_get_(failure, "text")), filled[400] = "", *out = filled;
  for (char* at = text; at && *at && out < filled + sizeof filled - 24; at++) {
    const int is_brace = qcm_is_(kind, "size") && (*at == '{' || *at == '}');
    if (is_brace && at[1] != *at) out += sprintf(out, "%lld", (long long)sizes[strtol(at + 1, &at, 10)]);
    else *out++ = *at, at += is_brace;
  }
  free(text);
  if (!qcm_is_(kind, "index")) return qcm_fail_("%s", filled);
  return qcm_fail_("%s: index %lld is out of range for an axis of size %lld", filled, (long long)words[1], (long long)words[2]);
}

static inline size_t qcm_buffer_bytes_(const qcm_buffer_* buffer, const int64_t* sizes) {
  size_t size = buffer->words[0];
  for (const int64_t* dim = buffer->words + 2; dim < buffer->words + 2 + buffer->words[1]; dim++) size *= *dim < 0 ? sizes[-*dim] : *dim;
  return size;
}

static inline void* qcm_allocate_(size_t size) {
  void* block = NULL;
  return posix_memalign(&block, 64, size + 64) ? (qcm_fail_("out of memory"), (void*)0) : block;
}

// Enters the inputs' sizes and addresses.
static inline int qcm_bind_(const qcm_model* m, const qcm_tensor* inputs, int64_t* sizes, void** addresses) {
  for (int at = 0; at < m->description.input_count; at++) {
    const qcm_tensor *given = &inputs[at], *wanted = &m->tensors[at];
    const int buffer = m->places[at].buffer;
    if (given->rank != wanted->rank) return qcm_fail_("input '%s' must have %d axes", wanted->name, (int)wanted->rank);
    int is_empty = 0;
    for (int axis = 0; axis < given->rank; axis++) {
      const int64_t dim = m->buffers[buffer].words[2 + axis], size = given->shape[axis];
      if (dim < 0 && m->buffers[buffer].leaf != (buffer ? m->buffers[buffer - 1].leaf : -1)) sizes[-dim] = size;
      if (size < 0 || size != (dim < 0 ? sizes[-dim] : dim))
        return qcm_fail_("input '%s' cannot have the size %lld on axis %d", wanted->name, (long long)size, axis);
      is_empty |= !size;
    }
    if (!given->data && !is_empty) return qcm_fail_("input '%s' has no data", wanted->name);
    if (buffer < 0) memcpy(&sizes[m->places[at].slot], given->data, 8);
    else addresses[buffer] = given->data;
  }
  for (int at = 0; at < m->counts.inputs; at++) if (m->buffers[at].state) addresses[at] = m->buffers[at].state;
  for (const qcm_buffer_* x = m->buffers + m->counts.inputs; x < m->buffers + m->counts.inputs + m->counts.outputs; x++)
    for (int at = 0; x->target >= 0 && at < m->counts.inputs; at++) {
      const uintptr_t a = (uintptr_t)addresses[at], b = (uintptr_t)addresses[x->target];
      const size_t first = qcm_buffer_bytes_(&m->buffers[at], sizes), second = qcm_buffer_bytes_(&m->buffers[x->target], sizes);
      if (at != x->target && first && second && a < b + second && b < a + first) return qcm_fail_("an input that the model writes to overlaps another");
    }
  return 0;
}

static inline int qcm_stages_(qcm_model* m, int64_t* call, int64_t* sizes, void** addresses) {
  const int64_t buffers = m->counts.inputs + m->counts.outputs;
  for (int64_t stage = 0; stage < m->counts.stages; stage++) {
    if (m->derive(sizes, stage), sizes[0]) return qcm_report_(m, sizes, sizes);
    // An arena follows its size. The last call's is reused, since fresh pages cost a fault each.
    const int64_t need = sizes[m->counts.arena_slot];
    int64_t* arena = (int64_t*)__atomic_exchange_n(&m->spare_arena, (void*)0, __ATOMIC_ACQ_REL);
    if (!arena || *arena < need || (*arena / 4 > need && *arena > 32 << 20)) {
      free(arena);
      if (!(arena = (int64_t*)qcm_allocate_(need))) return -1;
      *arena = need;
    }
    addresses[buffers + stage] = arena + 8;
    for (int64_t at = m->counts.inputs; stage == m->counts.stages - 1 && at < buffers; at++)
      if (!m->buffers[at].words[0]) addresses[at] = addresses[m->buffers[at].target];
      else if (!(addresses[at] = qcm_allocate_(qcm_buffer_bytes_(&m->buffers[at], sizes)))) return -1;
    memcpy(call + 9, addresses, 8 * (buffers + m->counts.stages));
    if (m->run(call, stage), call[0]) return qcm_report_(m, call, sizes);
  }
  for (int64_t at = m->counts.inputs; at < buffers; at++)
    if (m->buffers[at].target >= 0 && m->buffers[at].words[0])
      memcpy(addresses[m->buffers[at].target], addresses[at], qcm_buffer_bytes_(&m->buffers[m->buffers[at].target], sizes));
  return 0;
}

static inline int qcm_run(qcm_model* m, const qcm_tensor* inputs, qcm_tensor* outputs) {
  const int64_t buffers = m->counts.inputs + m->counts.outputs, blocks = buffers + m->counts.stages;
  const int first = m->description.input_count, count = m->description.output_count;
  int64_t* call = (int64_t*)calloc(9 + blocks + m->counts.size_words, 8);
  void** addresses = (void**)calloc(blocks + count, sizeof *addresses);  // and then the sizes that are outputs
  if (!call || !addresses) return free(call), free(addresses), qcm_fail_("out of memory");
  int64_t *sizes = call + 9 + blocks, seeds[2] = {__atomic_fetch_add(&m->calls, 1, __ATOMIC_RELAXED), 0};
  call[3] = (int64_t)m->parallel, call[4] = (int64_t)m->thread_number, call[5] = m->threads;
  call[6] = (int64_t)m->weights, call[7] = (int64_t)sizes;
  int failed = qcm_bind_(m, inputs, sizes, addresses);
  if (!failed && m->seeds >= 0) {  // random ops draw from the count of calls and 62 fresh bits
    if (getrandom(&seeds[1], 8, 0) != 8) failed = qcm_fail_("the system gave no random numbers");
    seeds[1] &= ((int64_t)1 << 62) - 1, addresses[m->seeds] = seeds;
  }
  for (int at = 0; at < count && !failed; at++)
    if (m->places[first + at].buffer < 0 && !(addresses[blocks + at] = qcm_allocate_(8))) failed = -1;
  if (m->has_state) pthread_mutex_lock(&m->state_lock);
  if (!failed) failed = qcm_stages_(m, call, sizes, addresses);
  if (m->has_state) pthread_mutex_unlock(&m->state_lock);
  for (int at = 0; at < count && !failed; at++) {
    const qcm_place_ place = m->places[first + at];
    void** own = &addresses[place.buffer < 0 ? blocks + at : place.buffer];
    outputs[at] = m->tensors[first + at], outputs[at].data = *own, *own = NULL;
    if (place.buffer < 0) memcpy(outputs[at].data, &sizes[place.slot], 8);
    for (int axis = 0; axis < outputs[at].rank; axis++)
      if (outputs[at].shape[axis] < 0) outputs[at].shape[axis] = sizes[-m->buffers[place.buffer].words[2 + axis]];
  }
  for (int64_t at = m->counts.inputs; at < blocks + count; at++)
    if (at < buffers ? m->buffers[at].words[0] : at >= blocks) free(addresses[at]);
    else if (at >= buffers && addresses[at]) free(__atomic_exchange_n(&m->spare_arena, (void*)((char*)addresses[at] - 64), __ATOMIC_ACQ_REL));
  free(call), free(addresses);
  return failed;
}

struct qcm_sequence {
  qcm_model* model;
  qcm_tensor* inputs;
  int64_t max_length, vocabulary, piece, block, rotary_switch, recurrent;  // as the manifest has them
  int64_t length, cached, is_long, first_state;
  int64_t *tokens, *counting, *zeros;  // in one allocation. `counting` is 0, 1, 2, ...
};

static inline void qcm_sequence_free(qcm_sequence* s) {
  if (!s) return;
  for (int64_t at = s->first_state; s->inputs && at < s->model->description.input_count; at++)
    if (s->inputs[at].data) munmap(s->inputs[at].data, qcm_bytes(&s->inputs[at]));
  free(s->inputs), free(s->tokens), free(s);
}

static inline qcm_sequence* qcm_sequence_new(qcm_model* m) {
  const char* stated = qcm_get_(qcm_get_(m->manifest, "signature"), "decoding");
  if (!*stated) return qcm_fail_("the model is not a decoder"), (qcm_sequence*)NULL;
  if (atoll(qcm_get_(stated, "source_length"))) return qcm_fail_("the decoder has an encoder, which only Python can run"), (qcm_sequence*)NULL;
  qcm_sequence* s = (qcm_sequence*)calloc(1, sizeof *s);
  if (!s) return qcm_fail_("out of memory"), s;
  s->model = m, s->max_length = atoll(qcm_get_(stated, "max_length")), s->vocabulary = atoll(qcm_get_(stated, "vocabulary"));
  s->piece = atoll(qcm_get_(stated, "piece")), s->block = atoll(qcm_get_(stated, "block"));
  s->rotary_switch = atoll(qcm_get_(stated, "switch")), s->recurrent = atoll(qcm_get_(stated, "recurrent"));
  s->first_state = s->recurrent ? 6 : s->block ? 5 : 2;
  s->tokens = (int64_t*)calloc(4 * s->max_length, 8);
  s->inputs = (qcm_tensor*)calloc(m->description.input_count, sizeof *s->inputs);
  int failed = !s->tokens || !s->inputs;
  for (int at = 0; !failed && at < m->description.input_count; at++) {
    qcm_tensor* x = &s->inputs[at];
    *x = m->tensors[at];
    if (at < s->first_state) continue;
    if (s->block) x->shape[0] = at + s->recurrent < m->description.input_count ? (s->max_length + s->block - 1) / s->block : 1;
    // Its pages take memory only once they are written.
    x->data = mmap(NULL, qcm_bytes(x), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (x->data == MAP_FAILED) x->data = NULL, failed = 1;
  }
  if (failed) return qcm_sequence_free(s), qcm_fail_("out of memory"), (qcm_sequence*)NULL;
  s->counting = s->tokens + s->max_length, s->zeros = s->counting + 2 * s->max_length;
  for (int64_t at = 0; at < (s->rotary_switch ? 2 : 1) * s->max_length; at++) s->counting[at] = at;
  return s;
}

static inline int qcm_sequence_reset(qcm_sequence* s, int64_t length) {
  if (length < 0 || length > s->length)
    return qcm_fail_("the cache has %lld tokens, so it cannot keep %lld", (long long)s->length, (long long)length);
  if (length < s->cached) s->cached = s->recurrent ? 0 : length;  // recurrent state cannot be rewound
  s->length = length;
  return 0;
}

// Runs the next `count` tokens that are not cached.
static inline int qcm_piece_(qcm_sequence* s, int64_t count, qcm_tensor* logits) {
  qcm_tensor* x = s->inputs;
  x[0].shape[0] = count, x[0].data = s->tokens + s->cached;
  x[1].data = &s->cached;
  if (s->block) {  // the positions, their one owner, its blocks in order, and the last row
    x[1].shape[0] = count, x[1].data = s->counting + s->is_long * s->max_length + s->cached;
    x[2].shape[0] = count, x[2].data = s->zeros;
    x[3].shape[0] = 1, x[3].shape[1] = (s->cached + count + s->block - 1) / s->block, x[3].data = s->counting;
    x[4].shape[0] = 1, x[4].data = s->counting + count - 1;
  }
  if (s->recurrent) x[5].shape[0] = 1, x[5].data = s->zeros;  // its one slot
  if (!qcm_run(s->model, x, logits)) return s->cached += count, 0;
  return s->cached *= !s->recurrent, -1;
}

static inline int qcm_step(qcm_sequence* s, const int64_t* tokens, int64_t count, qcm_tensor* logits) {
  if (count < 1 || !tokens) return qcm_fail_("a step takes one or more tokens");
  if (count > s->max_length - s->length)
    return qcm_fail_("%lld tokens and %lld more would pass max_length, which is %lld", (long long)s->length, (long long)count, (long long)s->max_length);
  for (int64_t at = 0; at < count; at++)
    if (tokens[at] < 0 || tokens[at] >= s->vocabulary)
      return qcm_fail_("token %lld is out of range for a vocabulary of %lld", (long long)tokens[at], (long long)s->vocabulary);
  memcpy(s->tokens + s->length, tokens, 8 * count);
  const int64_t end = s->length + count, is_long = s->rotary_switch && end > s->rotary_switch;
  if (is_long != s->is_long) s->cached = 0, s->is_long = is_long;  // every token takes the other factors
  qcm_tensor last;
  for (last.data = NULL; s->cached < end;) {
    int64_t size = end - s->cached < s->piece ? end - s->cached : s->piece;
    // A step without blocks takes the long factors only if it ends past the switch.
    if (is_long && !s->block && s->cached + size <= s->rotary_switch) size = s->rotary_switch + 1 - s->cached;
    free(last.data), last.data = NULL;
    if (qcm_piece_(s, size, &last)) return qcm_sequence_reset(s, s->length), -1;
  }
  last.shape[0] = last.shape[last.rank - 1], last.rank = 1;
  *logits = last, s->length = end;
  return 0;
}
#endif
