// Package invitation owns the word that brings a second machine to the first: a secret, what the two will do, and a checksum.
package invitation

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/core"
)

// checksum covers the command, so that one never takes another's word.
func checksum(command string, raw []byte) string {
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE(append([]byte(command), raw...)))
}

func word(command string, secret core.ID, terms any) string {
	text, _ := json.Marshal(terms)
	raw := slices.Concat(secret[:], text)
	return base64.RawURLEncoding.EncodeToString(append(raw, checksum(command, raw)...))
}

// Print says what to paste.
func Print(to io.Writer, command string, secret core.ID, terms any) {
	_, _ = fmt.Fprintf(to, "On the other machine, run:\n\n  hetlink %s --join=%s\n\n", command, word(command, secret, terms))
}

// Accept reads a word, even one that a terminal has wrapped.
func Accept(command, word string, terms any) (secret core.ID, err error) {
	raw, err := base64.RawURLEncoding.DecodeString(strings.Join(strings.Fields(word), ""))
	end := len(raw) - 8
	if err != nil || end < len(secret) || checksum(command, raw[:end]) != string(raw[end:]) || json.Unmarshal(raw[len(secret):end], terms) != nil {
		return secret, fmt.Errorf("that is not the whole of what `hetlink %s --pair` printed; copy it again", command)
	}
	return core.ID(raw), nil
}
