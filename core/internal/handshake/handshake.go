package handshake

import (
	"cmp"
	"crypto/hmac"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/sys"
)

// ErrNotListening means that the process is there but the listener is not.
var ErrNotListening = fault.Usage.Errorf("nobody listens at this address any more")

// ErrNoProof means that the other side has failed to prove a secret.
var ErrNoProof = errors.New("the other side does not know the secret")

var (
	errWrongNode = errors.New("another process answers there")
	errOtherKey  = fault.Usage.Errorf("the peer's HETLINK_KEY_FILE holds another key")
)

// Greeting is the outcome of a handshake.
type Greeting struct {
	key         wire.Key // that both sides proved
	transcript  []byte
	PeerTimeout time.Duration
	PeerName    string
	Features    uint64 // the peer's
}

func (h *Host) timeoutMillis() uint32 { return uint32(h.Timeout / time.Millisecond) }

func millis(ms uint32) time.Duration { return time.Duration(ms) * time.Millisecond }

// Greet is the dialer's half of the handshake.
func (h *Host) Greet(socket *sys.Socket, key wire.Key, hello wire.Hello) (Greeting, error) {
	hello.MinVersion, hello.MaxVersion = wire.Version, wire.Version
	hello.KeyID, hello.TimeoutMillis, hello.Nonce = key.ID(), h.timeoutMillis(), Random()
	hello.Features, key = h.features, h.strengthen(key)
	hello.Nonce = key.Vouch(hello.Nonce)
	transcript := hello.Append(nil)
	if _, err := socket.Write(transcript); err != nil {
		return Greeting{}, err
	}
	raw, err := readFull(socket, wire.ReplySize)
	if err != nil {
		return Greeting{}, err
	}
	reply, err := wire.ParseReply(raw)
	if err == nil {
		err = h.refusal(reply)
	}
	if err != nil {
		return Greeting{}, err
	}
	transcript = append(transcript, raw...)
	if err := expectProof(socket, key.Prove(wire.LabelAcceptor, transcript)); err != nil {
		return Greeting{}, err
	}
	_, err = socket.Write(key.Prove(wire.LabelDialer, transcript))
	return Greeting{key, transcript, millis(reply.TimeoutMillis), socket.PeerName(), reply.Features}, err
}

func otherVersions(lowest, highest uint16) error {
	theirs := fmt.Sprint("version ", lowest)
	if highest != lowest {
		theirs = fmt.Sprintf("versions %d to %d", lowest, highest)
	}
	return fault.Usage.Errorf("the peer speaks wire %s, and this process version %d; every rank needs the same release of hetlink", theirs, wire.Version)
}

// refusal returns why a reply is no welcome, or nil.
func (h *Host) refusal(reply wire.Reply) error {
	unexplained := fmt.Errorf("the peer refused the connection with verdict %d", reply.Verdict)
	switch reply.Verdict {
	case wire.Welcome:
		return h.agree(reply.Features)
	case wire.WrongGuards:
		return cmp.Or(h.agree(reply.Features), unexplained)
	case wire.WrongVersion:
		return otherVersions(reply.MinVersion, reply.MaxVersion)
	case wire.WrongNode:
		return errWrongNode
	case wire.UnknownKey:
		return ErrNotListening
	case wire.WrongKey:
		return errOtherKey
	case wire.NoDescriptors:
		return errors.New("the peer has too many open files; raise its ulimit -n")
	}
	return unexplained
}

// LinkKey returns the key of a link that starts with this handshake.
func (g Greeting) LinkKey() wire.Key { return g.key.Derive(wire.LabelLink, g.transcript) }

// Session returns a key that only the two ends of this socket know.
func (g Greeting) Session() wire.Key { return g.key.Derive(wire.LabelSession, g.transcript) }

func readFull(socket *sys.Socket, size int) ([]byte, error) {
	b := make([]byte, size)
	if _, err := io.ReadFull(socket, b); err != nil {
		return nil, fmt.Errorf("the handshake broke off: %w", err)
	}
	return b, nil
}

func expectProof(socket *sys.Socket, want []byte) error {
	got, err := readFull(socket, wire.ProofSize)
	if err == nil && !hmac.Equal(got, want) {
		return ErrNoProof
	}
	return err
}

// Discard closes a connection at whatever stage it has reached.
func Discard(socket *sys.Socket, conn lane.Conn) {
	if conn != nil {
		conn.Close()
	} else {
		socket.Close()
	}
}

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
