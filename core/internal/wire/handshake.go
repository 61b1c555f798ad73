package wire

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
)

// Version is the only one that this release speaks. A handshake has room for a range.
const Version = 2

// Sizes of the handshake's messages. They are the same in every version.
const (
	HelloSize = 64
	ReplySize = 48
	ProofSize = sha256.Size
)

const handshakeMagic = "hetlink\x00"

// ErrStranger means that the other side does not speak this protocol.
var ErrStranger = errors.New("the other side is not hetlink")

// Key is a listener's secret, or the key of a link that is derived from one.
type Key [16]byte

// ID names the key in public.
func (k Key) ID() uint64 {
	sum := sha256.Sum256(k[:])
	return le.Uint64(sum[:])
}

// Label separates the uses of a key.
type Label string

// The uses of a key.
const (
	LabelAcceptor Label = "acceptor"
	LabelDialer   Label = "dialer"
	LabelLink     Label = "link"
	LabelOpen     Label = "open"
	LabelAccept   Label = "accept"
	LabelKeyFile  Label = "key file"
	LabelHello    Label = "hello"
	LabelSession  Label = "session"
	LabelPlace    Label = "place"
	LabelProbe    Label = "probe"
)

// Prove returns the proof that the key's holder has seen the transcript.
func (k Key) Prove(label Label, transcript []byte) []byte {
	mac := hmac.New(sha256.New, k[:])
	mac.Write(append([]byte(label), 0))
	mac.Write(transcript)
	return mac.Sum(nil)
}

// Derive returns a further key, such as that of the link or the connection that a transcript is of.
func (k Key) Derive(label Label, data []byte) Key { return Key(k.Prove(label, data)) }

// Vouch ends a dialer's nonce with a short proof, which sets its hello apart from a stranger's.
func (k Key) Vouch(nonce [16]byte) [16]byte {
	copy(nonce[12:], k.Prove(LabelHello, nonce[:12]))
	return nonce
}

// The features of a handshake on which both sides must agree.
const (
	GuardKeyFile uint64 = 1 << iota
	GuardTLS
)

// FeatureRDMA says that a process has that lane.
const FeatureRDMA uint64 = 1 << 2

// ChannelTranscript is what both sides prove when they open a channel on a link.
func ChannelTranscript(link Key, channel uint32) []byte { return le.AppendUint32(link[:], channel) }

// Purpose says what a connection is for.
type Purpose uint8

// The purposes of a connection.
const (
	NewLink       Purpose = 1 // connection 1 of a new link; proves a listener's secret
	NewConnection Purpose = 2 // a further connection; proves the link's key
	SideSocket    Purpose = 3 // carries descriptors for a channel; proves the link's key
	Enquiry       Purpose = 4 // asks a link's dialer whether it still has the link; proves the link's key
)

// Hello opens a connection.
type Hello struct {
	MinVersion, MaxVersion uint16
	Purpose                Purpose
	Path                   uint8 // of a further connection
	_                      uint16
	Features               uint64
	Node                   uint64 // the process that the dialer wants, or 0 if it knows only a port
	KeyID                  uint64
	Number                 uint32 // of the connection, or of the channel that gets a side socket
	TimeoutMillis          uint32
	Nonce                  [16]byte
}

// Append encodes the hello.
func (h Hello) Append(b []byte) []byte { return appendFixed(append(b, handshakeMagic...), h) }

// ParseHello decodes a hello.
func ParseHello(b []byte) (Hello, error) { return parseHandshake[Hello](b) }

// Verdict is the acceptor's answer to a hello.
type Verdict uint8

// The verdicts.
const (
	Welcome       Verdict = 0
	WrongVersion  Verdict = 1
	WrongNode     Verdict = 2
	UnknownKey    Verdict = 3
	WrongGuards   Verdict = 4
	WrongKey      Verdict = 5
	NoDescriptors Verdict = 6
)

// Reply answers a hello. After a Welcome the acceptor's proof follows.
type Reply struct {
	MinVersion, MaxVersion uint16
	Verdict                Verdict
	_                      [3]byte
	Features               uint64
	_                      uint32
	TimeoutMillis          uint32
	Nonce                  [16]byte
}

// Append encodes the reply.
func (p Reply) Append(b []byte) []byte { return appendFixed(append(b, handshakeMagic...), p) }

// ParseReply decodes a reply.
func ParseReply(b []byte) (Reply, error) { return parseHandshake[Reply](b) }

func parseHandshake[T Hello | Reply](b []byte) (message T, err error) {
	body, ours := bytes.CutPrefix(b, []byte(handshakeMagic))
	if !ours {
		return message, ErrStranger
	}
	r := reader{rest: body}
	r.fixed(&message)
	return message, r.err()
}
