package link

import (
	"strings"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// guards are the settings that strengthen a link. They are part of what both
// sides prove, and a side that has one never goes without it.
type guards struct {
	keyFile []byte
	encrypt bool
}

func (g guards) features() (bits uint64) {
	if g.keyFile != nil {
		bits |= wire.GuardKeyFile
	}
	if g.encrypt {
		bits |= wire.GuardTLS
	}
	return bits
}

func (g guards) strengthen(key wire.Key) wire.Key {
	if g.keyFile == nil {
		return key
	}
	return key.Mix(g.keyFile)
}

// agree names the guards that only one side has.
func (g guards) agree(theirs uint64) error {
	var differences []string
	for i, name := range []string{"HETLINK_KEY_FILE", "HETLINK_ENCRYPT"} {
		switch bit := uint64(1) << i; {
		case g.features()&bit > theirs&bit:
			differences = append(differences, "this process has "+name+" and the peer has not")
		case g.features()&bit < theirs&bit:
			differences = append(differences, "the peer has "+name+" and this process has not")
		}
	}
	if differences == nil {
		return nil
	}
	return fault.Usage.Errorf("%s; every rank needs the same", strings.Join(differences, ", and "))
}
