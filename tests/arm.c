// Calls ./model.so on the files in the working folder. The arguments are the symbolic sizes.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { BYTES = 1 << 21, WORDS = 256 };
static _Alignas(64) char weights[BYTES], input[BYTES], output[BYTES], arena[BYTES];
static int64_t sizes[WORDS], call[WORDS];

static void transfer(const char* name, void* data, size_t size, int write) {
  FILE* file = fopen(name, write ? "wb" : "rb");
  if (!file || (write ? fwrite(data, 1, size, file) != size : fread(data, 1, size, file) == size))
    exit(2);
  fclose(file);
}

int main(int count, char** arguments) {
  void* library = dlopen("./model.so", RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  int (*derive)(int64_t*, int64_t) = dlsym(library, "qcompile_sizes");
  int (*run)(int64_t*, int64_t) = dlsym(library, "qcompile_run");
  transfer("weights", weights, BYTES, 0);
  transfer("input", input, BYTES, 0);
  for (int at = 1; at < count; at++) sizes[GIVEN_SIZES + at - 1] = atoll(arguments[at]);
  derive(sizes, 0);
  call[WEIGHTS] = (int64_t)weights;
  call[SIZES] = (int64_t)sizes;
  call[INPUTS] = (int64_t)input;
  call[INPUTS + 1] = (int64_t)output;
  call[INPUTS + 2] = (int64_t)arena;
  if (!sizes[0]) run(call, 0);
  transfer("sizes", sizes, sizeof sizes, 1);
  transfer("output", output, BYTES, 1);
  return sizes[0] || call[0];
}
