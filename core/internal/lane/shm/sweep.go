package shm

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/logging"
)

// settled is the age from which a socket's bind has surely returned. Before that it looks dead.
const settled = 2 * time.Second

var socketName = regexp.MustCompile(`^[0-9a-f]{16}\.sock$`)

// On a network's file system, the live sockets of other hosts look dead too.
var localFileSystems = []int64{
	unix.TMPFS_MAGIC, unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
}

// sweep removes the sockets that killed processes have left beside our own.
func sweep(own string) {
	dir := filepath.Dir(own)
	var fs unix.Statfs_t
	// Our own shows whether this kernel can tell the living from the dead.
	if unix.Statfs(dir, &fs) != nil || !slices.Contains(localFileSystems, fs.Type) || !errors.Is(knock(own), unix.EPROTOTYPE) {
		return
	}
	entries, _ := os.ReadDir(dir) // what cannot be listed can stay
	for _, entry := range entries {
		if entry.Type() != os.ModeSocket || !socketName.MatchString(entry.Name()) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > settled && errors.Is(knock(path), unix.ECONNREFUSED) {
			logging.Log.Debug("removing a stale socket", "path", path, "error", os.Remove(path))
		}
	}
}

// knock connects with the wrong type of socket, so that a living owner notices nothing.
func knock(path string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Connect(fd, &unix.SockaddrUnix{Name: path}), unix.Close(fd))
}
