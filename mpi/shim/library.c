// Finds the process's MPI library and GPU drivers.
#define _GNU_SOURCE
#include "../../cabi/objects.h"
#include "shim.h"

static bool is_own(const void *address) { return hl_is_same_object(address, &hl_mpi); }

static bool defines(void *handle, const char *name) {
    void *found = dlsym(handle, name);
    return found && !is_own(found);
}

static void *find_local(const char *name) {
    static void *library;
    void *handle = __atomic_load_n(&library, __ATOMIC_ACQUIRE);
    if (!handle && (handle = search_objects(NULL, defines, name))) __atomic_store_n(&library, handle, __ATOMIC_RELEASE);
    return handle ? dlsym(handle, name) : NULL;
}

void *hl_next(const char *name) {
    void *found = dlsym(RTLD_NEXT, name) ?: find_local(name);
    dlerror();
    return found;
}

// The program comes first, since it may have its own copy of one of Open MPI's objects.
static void *symbol(const char *name) {
    void *found = dlsym(RTLD_DEFAULT, name);
    return found && !is_own(found) ? found : hl_next(name);
}

struct hl_mpi hl_mpi = {.symbol = symbol};

bool hl_knows_mpi(void) {
    static enum { UNASKED, KNOWN, STRANGE } answer;
    if (__atomic_load_n(&answer, __ATOMIC_ACQUIRE) == UNASKED && hl_next("MPI_Init")) {
        hl_mpi.is_open_mpi = symbol("ompi_mpi_comm_world");
        __atomic_store_n(&answer, hl_mpi.is_open_mpi || symbol("MPIR_Dup_fn") ? KNOWN : STRANGE, __ATOMIC_RELEASE);
    }
    return __atomic_load_n(&answer, __ATOMIC_ACQUIRE) == KNOWN;
}

static uint64_t loads_without_driver;

// Leaves the loader's count of loads in *data. It stops at once unless that has changed.
static int look_for_driver(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    if ((*(uint64_t *)data = info->dlpi_adds) == __atomic_load_n(&loads_without_driver, __ATOMIC_RELAXED)) return -1;
    const char *name = basename(info->dlpi_name);
    return !strncmp(name, "libcuda.so", 10) || !strncmp(name, "libamdhip64", 11) || !strncmp(name, "libze_loader", 12);
}

bool hl_has_driver(void) {
    static bool has;
    if (__atomic_load_n(&has, __ATOMIC_RELAXED)) return true;
    uint64_t loads = 0;
    int found = dl_iterate_phdr(look_for_driver, &loads);
    if (found > 0) __atomic_store_n(&has, true, __ATOMIC_RELAXED);
    if (found == 0) __atomic_store_n(&loads_without_driver, loads, __ATOMIC_RELAXED);
    return found > 0;
}
