package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/hetlink/hetlink/internal/fault"
)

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
