package driver

/*
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>

static int first_object(struct dl_phdr_info *info, size_t size, void *loads) {
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

static unsigned long long hl_loads(void) {
    unsigned long long loads = 0;
    dl_iterate_phdr(first_object, &loads);
    return loads;
}
*/
import "C"

import "sync/atomic"

// Watch finds a library that the process has loaded by itself. Looking for one
// searches the disk, so it looks again only after something has been loaded.
type Watch struct {
	Names []string

	loads  atomic.Uint64 // set after handle
	handle atomic.Pointer[byte]
}

// Handle returns the first of the libraries that the process has, or nil.
func (w *Watch) Handle() Handle {
	if w.handle.Load() == nil {
		// Under no lock: a library's constructor may call us with the loader's held.
		if loads := uint64(C.hl_loads()); loads != w.loads.Load() {
			w.handle.CompareAndSwap(nil, (*byte)(open(w.Names, C.RTLD_LAZY|C.RTLD_NOLOAD)))
			w.loads.Store(loads)
		}
	}
	return Handle(w.handle.Load())
}
