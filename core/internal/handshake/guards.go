package handshake

import (
	"crypto/hmac"
	"strings"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Guards are the settings that strengthen a link: a key file, and TLS. They are part of
// what both sides prove, and a side that has one never goes without it.

func (h *Host) strengthen(key wire.Key) wire.Key {
	if h.keyFile == nil {
		return key
	}
	return key.Derive(wire.LabelKeyFile, h.keyFile)
}

// agree names the guards that only one side has.
func (h *Host) agree(theirs uint64) error {
	var differences []string
	for i, name := range []string{"HETLINK_KEY_FILE", "HETLINK_ENCRYPT"} {
		switch bit := uint64(1) << i; {
		case h.features&bit > theirs&bit:
			differences = append(differences, "this process has "+name+" and the peer has not")
		case h.features&bit < theirs&bit:
			differences = append(differences, "the peer has "+name+" and this process has not")
		}
	}
	if differences == nil {
		return nil
	}
	return fault.Usage.Errorf("%s; every rank needs the same", strings.Join(differences, ", and "))
}

func vouches(hello wire.Hello, key wire.Key) bool {
	vouched := key.Vouch(hello.Nonce)
	return hmac.Equal(vouched[:], hello.Nonce[:])
}
