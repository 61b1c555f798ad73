//go:build !amd64

package codec

func fastest() Codec { return Portable }
