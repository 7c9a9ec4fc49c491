/* Loading a shared library at run time. */
#include <dlfcn.h>

static inline void *load_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }
static inline void *find_function(void *library, const char *name) { return dlsym(library, name); }
static inline const char *loader_error(void) { return dlerror(); }
static inline void unload_library(void *library) { dlclose(library); }
