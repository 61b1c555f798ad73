// Package sockdir owns HETLINK_DIR, the folder of a user's Unix sockets. It calls sys.
package sockdir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

var swept sync.Once

// Listen makes a socket in HETLINK_DIR. Its path is absolute, since the host may change its working directory.
func Listen(dir string, private bool, name string) (socket *sys.Socket, path string, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, "", err
	}
	path = filepath.Join(dir, name)
	if err := checkLength(dir); err != nil {
		return nil, "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, "", fmt.Errorf("create HETLINK_DIR: %w", err)
	}
	if err := Check(dir, private); err != nil {
		return nil, "", err
	}
	if socket, err = sys.Listen(&unix.SockaddrUnix{Name: path}); err == nil {
		swept.Do(func() { sweep(path) })
	}
	return socket, path, err
}

func checkLength(dir string) error {
	if excess := len(dir+"/0123456789abcdef.sock") + 1 - len(unix.RawSockaddrUnix{}.Path); excess > 0 {
		return fmt.Errorf("HETLINK_DIR=%s is %d bytes too long for a Unix socket", dir, excess)
	}
	return nil
}

// Check says why a folder cannot be HETLINK_DIR. It need not exist.
func Check(dir string, private bool) error {
	var stat unix.Stat_t
	if private && unix.Lstat(dir, &stat) == nil && (int(stat.Uid) != os.Geteuid() || stat.Mode&0o077 != 0) {
		return fmt.Errorf("%s is not private to this user; remove it or set HETLINK_DIR", dir)
	}
	return checkLength(dir)
}

// settled is the age from which a socket's bind has surely returned. Before that it looks dead.
const settled = 2 * time.Second

var socketName = regexp.MustCompile(`^[0-9a-f]{16}\.(sock|info)$`)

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
