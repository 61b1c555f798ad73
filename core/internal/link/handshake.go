package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

var (
	errWrongNode = errors.New("another process answers there")
	errOtherKey  = fault.Usage.Errorf("the peer's HETLINK_KEY_FILE holds another key")
	errStarved   = errors.New("the peer has too many open files; raise its ulimit -n")
	errNoProof   = errors.New("the other side does not know the secret")
)

// greeting is the outcome of a handshake.
type greeting struct {
	key         wire.Key // that both sides proved
	transcript  []byte
	peerTimeout time.Duration
	peerName    string
	features    uint64 // the peer's
}

func (n *Node) timeoutMillis() uint32 { return uint32(n.timeout / time.Millisecond) }

// offers returns the features of the node's handshakes.
func (n *Node) offers() uint64 {
	if n.rdma != nil {
		return n.features() | wire.FeatureRDMA
	}
	return n.features()
}

func millis(ms uint32) time.Duration { return time.Duration(ms) * time.Millisecond }

// bounded limits ctx to the time-out.
func (n *Node) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return n.boundedWith(ctx, 0)
}

func (n *Node) boundedWith(ctx context.Context, more time.Duration) (context.Context, context.CancelFunc) {
	return awake.WithTimeout(ctx, n.timeout+more, fault.Remote.Errorf("no answer within %v", n.timeout))
}

// greet is the dialer's half of the handshake.
func (n *Node) greet(socket *sys.Socket, key wire.Key, hello wire.Hello) (greeting, error) {
	hello.MinVersion, hello.MaxVersion = wire.Version, wire.Version
	hello.KeyID, hello.TimeoutMillis, hello.Nonce = key.ID(), n.timeoutMillis(), random()
	hello.Features, key = n.offers(), n.strengthen(key)
	hello.Nonce = key.Vouch(hello.Nonce)
	transcript := hello.Append(nil)
	if _, err := socket.Write(transcript); err != nil {
		return greeting{}, err
	}
	raw, err := readFull(socket, wire.ReplySize)
	if err != nil {
		return greeting{}, err
	}
	reply, err := wire.ParseReply(raw)
	if err == nil && (reply.Verdict == wire.Welcome || reply.Verdict == wire.WrongGuards) {
		err = n.agree(reply.Features)
	}
	if err == nil {
		err = refusal(reply)
	}
	if err != nil {
		return greeting{}, err
	}
	transcript = append(transcript, raw...)
	if err := expectProof(socket, key.Prove(wire.LabelAcceptor, transcript)); err != nil {
		return greeting{}, err
	}
	_, err = socket.Write(key.Prove(wire.LabelDialer, transcript))
	return greeting{key, transcript, millis(reply.TimeoutMillis), socket.PeerName(), reply.Features}, err
}

func otherVersions(lowest, highest uint16) error {
	theirs := fmt.Sprint("version ", lowest)
	if highest != lowest {
		theirs = fmt.Sprintf("versions %d to %d", lowest, highest)
	}
	return fault.Usage.Errorf("the peer speaks wire %s, and this process version %d; every rank needs the same release of hetlink", theirs, wire.Version)
}

func refusal(reply wire.Reply) error {
	switch reply.Verdict {
	case wire.Welcome:
		return nil
	case wire.WrongVersion:
		return otherVersions(reply.MinVersion, reply.MaxVersion)
	case wire.WrongNode:
		return errWrongNode
	case wire.UnknownKey:
		return ErrNotListening
	case wire.WrongKey:
		return errOtherKey
	case wire.NoDescriptors:
		return errStarved
	}
	return fmt.Errorf("the peer refused the connection with verdict %d", reply.Verdict)
}

func (g greeting) session() wire.Key { return g.key.SessionKey(g.transcript) }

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
		return errNoProof
	}
	return err
}

// discard closes a connection at whatever stage it has reached.
func discard(socket *sys.Socket, conn lane.Stream) {
	if conn != nil {
		conn.Close()
	} else {
		socket.Close()
	}
}
