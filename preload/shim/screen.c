// Keeps our handles from the vendor's functions that this library does not export: newer ones, and those with C++ names.
// Each gets a stub, which looks for a handle among its arguments. The vendor's symbol table then names the stub, for
// all that is bound later, and so does every reference that was bound before.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim.h"

enum { STUB_SIZE = 16, ON_STACK = 6 };
#ifdef __aarch64__
enum { IN_REGISTERS = 8 };
#else
enum { IN_REGISTERS = 6 };
#endif

static struct {
    const char *name;
    uintptr_t function;
} screened[HL_STUBS];
static int used;

static int refused(void) { return NCCL_INVALID_USAGE; }

// Nobody knows how many arguments there are. So the first word that is a communicator decides, even if it merely lies near them.
void *hl_screen(int number, uintptr_t *registers, uintptr_t *stack) {
    uintptr_t *words[IN_REGISTERS + ON_STACK];
    int count = 0; // up to the last that may be ours
    for (int i = 0; i < IN_REGISTERS + ON_STACK && !hl_in_vendor; i++)
        if (*(words[i] = i < IN_REGISTERS ? &registers[i] : &stack[i - IN_REGISTERS]) >> HL_MARK_AT == HL_MARK) count = i + 1;
    for (int i = 0; i < count; i++) {
        void *comm = (void *)*words[i];
        if (!hl_is_communicator(comm)) continue;
        if (is_cell(comm)) comm = in_cell(comm);
        if (!comm || is_ours(comm)) return hl_not_built(screened[number].name), refused;
        *words[i] = (uintptr_t)comm;
        break;
    }
    return (void *)screened[number].function;
}

// These are known to take none.
static const char *const harmless[] = {
    "ncclParam*", "ncclResetDebugInit*", "ncclGet*DevicePointer", "ncclGet*DeviceLeInfo",
    "ncclLLA2A*", "ncclGin*box*CreateRequirement", "ncclLsaBarrierCreateRequirement",
};

bool hl_may_take_a_communicator(const char *name) {
    if (strncmp(name, "_Z", 2) == 0) return strstr(name, "ncclComm");
    name += name[0] == 'p';
    if (strncmp(name, "nccl", 4) && strncmp(name, "rccl", 4) && strncmp(name, "msccl", 5)) return false;
    for (size_t i = 0; i < sizeof harmless / sizeof *harmless; i++)
        if (fnmatch(harmless[i], name, 0) == 0) return false;
    return true;
}

// Writes a word of a loaded object, whatever the protection of its page.
static void overwrite(const struct dl_phdr_info *object, uintptr_t *word, uintptr_t value) {
    uintptr_t size = sysconf(_SC_PAGESIZE), page = (uintptr_t)word & -size;
    int protection = 0;
    bool sealed = false;
    for (const ElfW(Phdr) *p = object->dlpi_phdr; p < object->dlpi_phdr + object->dlpi_phnum; p++) {
        uintptr_t start = object->dlpi_addr + p->p_vaddr, end = start + p->p_memsz;
        if (p->p_type == PT_LOAD && (uintptr_t)word >= start && (uintptr_t)word < end)
            protection = PROT_READ | (p->p_flags & PF_W ? PROT_WRITE : 0) | (p->p_flags & PF_X ? PROT_EXEC : 0);
        sealed |= p->p_type == PT_GNU_RELRO && page >= (start & -size) && page < (end & -size);
    }
    if (mprotect((void *)page, size, protection | PROT_WRITE)) {
        hl_refuse(0, "cannot keep communicators across islands from the newer functions of NCCL or RCCL: %m");
        return;
    }
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
    mprotect((void *)page, size, sealed ? PROT_READ : protection);
}

static uintptr_t dynamic_value(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
    for (const ElfW(Phdr) *p = object->dlpi_phdr; p < object->dlpi_phdr + object->dlpi_phnum; p++)
        for (ElfW(Dyn) *d = (void *)(object->dlpi_addr + p->p_vaddr); p->p_type == PT_DYNAMIC && d->d_tag != DT_NULL; d++)
            if (d->d_tag == tag) return d->d_un.d_val;
    return 0;
}

// The loader adds the object's address to most of these in place.
static void *dynamic_table(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
    uintptr_t value = dynamic_value(object, tag);
    return (void *)(value && value < object->dlpi_addr ? value + object->dlpi_addr : value);
}

static size_t count_symbols(const struct dl_phdr_info *object) {
    const uint32_t *plain = dynamic_table(object, DT_HASH), *gnu = dynamic_table(object, DT_GNU_HASH);
    if (plain || !gnu) return plain ? plain[1] : 0;
    const uint32_t *buckets = gnu + 4 + 2 * gnu[2], *chains = buckets + gnu[0], first = gnu[1];
    uint32_t last = 0;
    for (uint32_t i = 0; i < gnu[0]; i++) last = buckets[i] > last ? buckets[i] : last;
    while (last >= first && !(chains[last - first] & 1)) last++;
    return last + 1;
}

static uintptr_t stub(int number) { return (uintptr_t)hl_stubs + STUB_SIZE * number; }

static int find_object(struct dl_phdr_info *object, size_t size, void *wanted) {
    (void)size;
    struct dl_phdr_info *found = wanted;
    if (object->dlpi_addr != found->dlpi_addr) return 0;
    return found->dlpi_phdr = object->dlpi_phdr, found->dlpi_phnum = object->dlpi_phnum, 1;
}

static void screen_exports(const struct dl_phdr_info *vendor) {
    ElfW(Sym) *symbols = dynamic_table(vendor, DT_SYMTAB);
    const char *names = dynamic_table(vendor, DT_STRTAB);
    for (ElfW(Sym) *s = symbols, *end = symbols + count_symbols(vendor); s < end; s++) {
        const char *name = names + s->st_name;
        if (s->st_shndx == SHN_UNDEF || ELF64_ST_TYPE(s->st_info) != STT_FUNC || !hl_may_take_a_communicator(name) || hl_own_symbol(name)) continue;
        if (used == HL_STUBS) {
            hl_refuse(0, "NCCL or RCCL has too many unknown functions to keep communicators across islands from them all, such as %s", name);
            return;
        }
        screened[used].name = name, screened[used].function = vendor->dlpi_addr + s->st_value;
        overwrite(vendor, &s->st_value, stub(used++) - vendor->dlpi_addr);
    }
}

static void rebind(const struct dl_phdr_info *object, ElfW(Sxword) table, ElfW(Sxword) size) {
    const ElfW(Rela) *first = dynamic_table(object, table);
    const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (size_t i = 0, count = dynamic_value(object, size) / sizeof *first; i < count; i++) {
        const ElfW(Sym) *s = &symbols[ELF64_R_SYM(first[i].r_info)];
        if (s == symbols || s->st_shndx != SHN_UNDEF || !hl_may_take_a_communicator(names + s->st_name)) continue;
        uintptr_t *word = (uintptr_t *)(object->dlpi_addr + first[i].r_offset);
        for (int number = 0; number < used; number++)
            if (*word == screened[number].function) overwrite(object, word, stub(number));
    }
}

static int rebind_object(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    return rebind(object, DT_JMPREL, DT_PLTRELSZ), rebind(object, DT_RELA, DT_RELASZ), 0;
}

void hl_screen_vendor(void *library) {
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return;
    struct dl_phdr_info vendor = {.dlpi_addr = map->l_addr};
    if (dl_iterate_phdr(find_object, &vendor)) screen_exports(&vendor);
    if (used) dl_iterate_phdr(rebind_object, NULL);
}
