//go:build library

package main

// It names a table of the runtime's, and so links only with the flags in build/dist.mk.
import _ "github.com/hetlink/hetlink/cabi/start"
