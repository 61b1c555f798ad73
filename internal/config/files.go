package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/hetlink/hetlink/internal/fault"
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

const minKey, maxKey = 16, 4096 // bytes

// Key returns what the key file holds, or nil if there is none.
func (c Config) Key() ([]byte, error) {
	if c.KeyFile == "" {
		return nil, nil
	}
	key, err := readRegular(c.KeyFile, maxKey)
	if err == nil && len(key) < minKey {
		err = fmt.Errorf("this has %d", len(key))
	}
	if err != nil {
		return nil, fault.Argument.Errorf("HETLINK_KEY_FILE=%q is not valid: it takes a file of %d to %d bytes: %w", c.KeyFile, minKey, maxKey, err)
	}
	// Editors and secret stores add and drop a line's end.
	return bytes.TrimSuffix(bytes.TrimSuffix(key, []byte("\n")), []byte("\r")), nil
}

func readRegular(path string, most int64) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // or a FIFO would block
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > most {
		return nil, errors.New("this is longer, or no regular file")
	}
	return io.ReadAll(io.LimitReader(file, most))
}
