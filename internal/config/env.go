package config

/*
#define _GNU_SOURCE
#include <link.h>
#include <stdlib.h>
#include <string.h>

extern char **environ;

static int is_rccl(struct dl_phdr_info *info, size_t size, void *unused) { return strstr(info->dlpi_name, "/librccl.so") != NULL; }
static int hl_has_rccl(void) { return dl_iterate_phdr(is_rccl, NULL); }
*/
import "C"

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/agnivade/levenshtein"
)

// lookupEnv asks C, because Go froze its copy of the environment when the library
// was loaded and the host may have changed it since.
func lookupEnv(name string) (value string, set bool) {
	hiding.Lock()
	defer hiding.Unlock()
	if name == commID && hiding.entry != nil {
		return C.GoString(hiding.entry)[len(commID+"="):], true
	}
	key := C.CString(name)
	defer C.free(unsafe.Pointer(key))
	found := C.getenv(key)
	return C.GoString(found), found != nil
}

func getenv(name string) string {
	value, _ := lookupEnv(name)
	return value
}

func hasRCCL() bool { return C.hl_has_rccl() != 0 }

const commID = "NCCL_COMM_ID"

var (
	hiding struct {
		sync.Mutex
		users int
		entry *C.char
	}
	standIn, overruled = C.CString("_" + commID + "="), C.CString("__" + commID + "=")
)

// HideCommID keeps NCCL_COMM_ID from a vendor's library until show is called, and reports whether that
// was still to do. It swaps one entry of the environment, which unlike unsetenv is safe beside other threads.
func HideCommID() (hid bool, show func()) {
	hiding.Lock()
	defer hiding.Unlock()
	for entry := range entries {
		switch {
		case !strings.HasPrefix(C.GoString(*entry), commID+"="):
		case hiding.entry == nil:
			hiding.entry, *entry, hid = *entry, standIn, true
		default: // the library has set it from a file, since it did not see the one that wins
			*entry, hid = overruled, true
		}
	}
	hiding.users++
	return hid, func() {
		hiding.Lock()
		defer hiding.Unlock()
		hiding.users--
		for entry := range entries {
			if hiding.users == 0 && *entry == standIn {
				*entry, hiding.entry = hiding.entry, nil
			}
		}
	}
}

func entries(yield func(**C.char) bool) {
	for entry := C.environ; entry != nil && *entry != nil && yield(entry); {
		entry = &unsafe.Slice(entry, 2)[1]
	}
}

const prefix = "HETLINK_"

// Unknown maps each variable that looks like a setting, and is none, to the nearest that is.
func Unknown() map[string]string {
	var known []string
	for _, s := range settings {
		if strings.HasPrefix(s.name, prefix) {
			known = append(known, s.name)
		}
	}
	nearest := map[string]string{}
	for entry := range entries {
		name, _, _ := strings.Cut(C.GoString(*entry), "=")
		upper := strings.ToUpper(name)
		if strings.HasPrefix(upper, prefix) && !strings.HasPrefix(name, prefix+"TEST_") && !slices.Contains(known, name) {
			nearest[name] = slices.MinFunc(known, func(a, b string) int {
				return cmp.Compare(levenshtein.ComputeDistance(upper, a), levenshtein.ComputeDistance(upper, b))
			})
		}
	}
	return nearest
}
