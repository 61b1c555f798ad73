// Preloaded into a program that is not ours, this prints hetlink's metrics as it exits.
#include <dlfcn.h>
#include <stdio.h>

__attribute__((destructor)) static void report(void) {
    static char text[1 << 16];
    void *library = dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD);
    size_t (*metrics)(char *, size_t) = library ? dlsym(library, "hetlink_metrics") : NULL;
    if (metrics) metrics(text, sizeof text), fputs(text, stdout);
}
