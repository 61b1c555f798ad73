// Package release owns the version, which the libraries, the command and the packages share.
package release

// Version is read by the Makefile too.
const Version = "0.2.0"
