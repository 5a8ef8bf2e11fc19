// Stands in for glibc's libraries when linking, so that a model asks for no version past 2.28.
// A symbol without a version binds to its oldest one at run time. These have faster ones by 2.28.
#if defined(LIBC) && defined(__x86_64__)
void memcpy(void) {}
#endif
#ifdef LIBM
void expf(void) {}
void exp2f(void) {}
void logf(void) {}
void log2f(void) {}
void powf(void) {}
#endif
