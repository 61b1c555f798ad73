package config

import (
	"cmp"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// systemDir holds the administrator's files.
var systemDir = "/etc"

// files returns those that NCCL and RCCL read settings from. An earlier one wins, and the environment over all.
// A process with RCCL puts that library's first, and either reads both, since a mixed cluster's hosts share their networks.
func files() []string {
	names := []string{"nccl.conf", "rccl.conf"}
	if hasRCCL() {
		names[0], names[1] = names[1], names[0]
	}
	var paths []string
	for _, name := range names {
		for _, home := range []string{getenv("HOME"), accountHome()} { // releases differ in which they ask
			paths = append(paths, cmp.Or(getenv("NCCL_CONF_FILE"), filepath.Join("/", home, "."+name)))
		}
		paths = append(paths, filepath.Join(systemDir, name))
	}
	return slices.Compact(paths)
}

var accountHome = sync.OnceValue(func() string {
	account, err := user.LookupId(strconv.Itoa(os.Getuid()))
	if err != nil {
		return ""
	}
	return account.HomeDir
})

// assignment is a value and where it is from.
type assignment struct{ value, file string }

// readFiles returns the first assignment to each name. As in NCCL, a line that is none is passed over.
func readFiles() map[string]assignment {
	found := map[string]assignment{}
	for _, path := range files() {
		text, err := readRegular(path, 1<<20)
		if err != nil && (!os.IsNotExist(err) || path == getenv("NCCL_CONF_FILE")) {
			warnOnce(path, "cannot read settings from a file", "file", path, "cause", err)
		}
		for line := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return strings.ContainsRune("\r\n\ufeff", r) }) {
			name, value, assigns := strings.Cut(line, "=")
			name = strings.TrimSpace(name)
			if _, earlier := found[name]; assigns && !earlier && strings.HasPrefix(name, "NCCL_") {
				found[name] = assignment{trim(value), path}
			}
		}
	}
	return found
}
