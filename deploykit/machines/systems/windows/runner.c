/* What the runner needs of Windows. It is linked with no start-up code, against ucrtbase.dll and kernel32.dll. */
#include <fcntl.h>
#include <io.h>
#include <stdarg.h>
#include <stdlib.h>
#include <windows.h>

#include "calls.h"

int main(int count, char **words);
int _configure_narrow_argv(int mode), _crt_atexit(void (*function)(void));

void dk_entry(void) {
    _configure_narrow_argv(1);
    _setmode(0, _O_BINARY);
    exit(main(*__p___argc(), *__p___argv()));
}

/* A compiler's own runtime library has these, and ucrtbase.dll does not. */
void __main(void) {}
int atexit(void (*function)(void)) { return _crt_atexit(function); }
int vfprintf(FILE *file, const char *format, va_list values) { return __stdio_common_vfprintf(0, file, format, NULL, values); }

int fprintf(FILE *file, const char *format, ...) {
    va_list values;
    va_start(values, format);
    return vfprintf(file, format, values);
}

int sprintf(char *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    return __stdio_common_vsprintf(0, text, (size_t)-1, format, NULL, values);
}

int64_t dk_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

void *dk_allocate(size_t size) {
    void *memory = _aligned_malloc(size ? size : 1, 64);
    if (!memory) dk_fail("no memory for %zu bytes", size);
    return memory;
}

void dk_free(void *memory) { _aligned_free(memory); }

void dk_pin(const unsigned char wanted[DK_MAX_CORES]) {
    DWORD_PTR cores = 0;
    for (int core = 0; core < 64; core++) cores |= (DWORD_PTR)wanted[core] << core;
    SetProcessAffinityMask(GetCurrentProcess(), cores);
}

/* It becomes the current folder, as its name may have characters that `fopen` cannot spell. */
const char *dk_program_folder(void) {
    static wchar_t path[32768];
    GetModuleFileNameW(NULL, path, sizeof path / sizeof *path);
    *wcsrchr(path, L'\\') = 0;
    if (!SetCurrentDirectoryW(path)) dk_fail("cannot enter this program's folder");
    return ".";
}

FILE *dk_take_output(void) {
    _setmode(1, _O_BINARY);
    return stdout;
}
