package link

import (
	"errors"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

func (p *pair) knock() *sys.Socket {
	socket, err := sys.Dial(p.ctx, p.lanes[0].Addrs(p.listener.Address())[0])
	require.NoError(p, err)
	p.Cleanup(socket.Close)
	require.NoError(p, socket.SetDeadline(time.Now().Add(time.Minute)))
	return socket
}

// say sends bytes on a new connection, and returns all that comes back.
func (p *pair) say(b []byte) []byte {
	socket := p.knock()
	_, err := socket.Write(b)
	require.NoError(p, err)
	answer, err := io.ReadAll(socket)
	require.NoError(p, err)
	return answer
}

func (p *pair) hello() wire.Hello {
	to := p.listener.Address()
	return wire.Hello{MinVersion: wire.Version, MaxVersion: wire.Version, Purpose: wire.NewLink, Node: to.Node, KeyID: to.Secret.ID(), Number: 1, Nonce: to.Secret.Vouch([16]byte{})}
}

func TestStrangersGetNothing(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		p.knock() // and stays silent
		require.Empty(p, p.say(noise(wire.HelloSize)))

		forged := p.hello()
		forged.Nonce[0]++
		require.Len(p, p.say(forged.Append(nil)), wire.ReplySize, "the key's id alone earns no proof")

		secret := p.listener.Address().Secret
		answer := p.say(append(p.hello().Append(nil), noise(wire.ProofSize)...))
		require.Len(p, answer, wire.ReplySize+wire.ProofSize)
		require.NotContains(p, string(answer), string(secret[:]))

		// The proof that fitted that exchange does not fit the next.
		replayed := secret.Prove(wire.LabelDialer, append(p.hello().Append(nil), answer[:wire.ReplySize]...))
		require.Len(p, p.say(append(p.hello().Append(nil), replayed...)), wire.ReplySize+wire.ProofSize)
		require.Zero(p, p.links(1))

		a, b := p.connect()
		p.works(a, b, 10)
	})
}

func TestEachListenerNeedsItsOwnSecret(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		guessed := p.listener.Address()
		guessed.Secret[0]++
		for range 2 { // without a link, and on one
			_, err := p.nodes[0].Dial(p.ctx, guessed)
			require.ErrorIs(p, err, ErrNotListening)
			p.connect()
		}
	})
}

func TestImpostorIsRefused(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		defer p.answerWith(append(wire.Reply{}.Append(nil), noise(wire.ProofSize)...))()
		_, err := p.nodes[0].Dial(p.ctx, p.listener.Address())
		require.ErrorContains(p, err, handshake.ErrNoProof.Error())
	})
}

// takeOver returns a socket that listens in place of the second node's.
func (p *pair) takeOver() *sys.Socket {
	for _, socket := range p.lanes[1].listening {
		socket.Close()
	}
	standIn, err := sys.Listen(p.lanes[0].Addrs(p.listener.Address())[0])
	require.NoError(p, err)
	return standIn
}

func TestOtherVersionsAreNamed(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		future := p.hello()
		future.MinVersion, future.MaxVersion = 7, 9
		reply, err := wire.ParseReply(p.say(future.Append(nil)))
		require.NoError(p, err)
		require.Equal(p, [3]any{wire.WrongVersion, uint16(wire.Version), uint16(wire.Version)}, [3]any{reply.Verdict, reply.MinVersion, reply.MaxVersion})
	})
	for want, versions := range map[string][2]uint16{"version 1": {1, 1}, "versions 7 to 9": {7, 9}} {
		onLanes(t, []string{"tcp"}, patient, func(p *pair) {
			defer p.answerWith(wire.Reply{MinVersion: versions[0], MaxVersion: versions[1], Verdict: wire.WrongVersion}.Append(nil))()
			_, err := p.nodes[0].Dial(p.ctx, p.listener.Address())
			require.EqualError(p, err, "the peer speaks wire "+want+", and this process version 2; every rank needs the same release of hetlink")
		})
	}
}

// answerWith has a stand-in for the second node say this to the next dialer.
func (p *pair) answerWith(answer []byte) (stop func()) {
	standIn := p.takeOver()
	go func() {
		if socket, err := standIn.Accept(); err == nil {
			defer socket.Close()
			_, _ = socket.Write(answer)
			_, _ = io.ReadAll(socket)
		}
	}()
	return standIn.Close
}

func TestPeerThatBreaksTheProtocolWritesNothing(t *testing.T) {
	for name, h := range map[string]wire.Header{
		"no credit":      {Kind: wire.Data, Seq: 1, Size: 8},
		"past the end":   {Kind: wire.Data, Offset: 128, Size: 8},
		"unknown kind":   {Kind: 99},
		"second open":    {Kind: wire.Open},
		"unasked accept": {Kind: wire.Accept},
		"absurd retire":  {Kind: wire.Retire, Channel: 1, Seq: 1 << 40},
	} {
		t.Run(name, func(t *testing.T) {
			eachLane(t, patient, func(p *pair) {
				a, b := p.connect()
				buf := make([]byte, 256)
				waiting := p.receive(b, buf)
				if h.Kind != wire.Retire {
					h.Channel = a.id
				}
				a.link.mu.Lock()
				a.link.frames.control(h, noise(8), a)
				a.link.unlock()
				require.ErrorContains(p, waiting.Wait(p.ctx), "broke the protocol")
				require.Equal(p, make([]byte, 256), buf)
			})
		})
	}
}

func TestSegmentIsSharedOnlyAtItsSize(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		require.Equal(p, p.lanes[0].Info().Name == "shm", a.Lane().Local)
		for _, size := range []int{8192, 4096} {
			if !a.Lane().Local {
				return
			}
			ours, err := mem.NewShared(size)
			require.NoError(p, err)
			defer ours.Close()
			dialed := make(chan error)
			go func() {
				socket, err := a.SideSocket(p.ctx)
				if err == nil {
					defer socket.Close()
					err = ours.Send(socket)
				}
				dialed <- err
			}()
			socket, err := b.SideSocket(p.ctx)
			require.NoError(p, errors.Join(err, <-dialed))
			defer socket.Close()
			theirs, err := mem.Receive(socket, 8192)
			if size != 8192 {
				require.ErrorContains(p, err, "has 4096 bytes, not 8192")
				continue
			}
			require.NoError(p, err)
			defer theirs.Close()
			ours.Word(4096).Store(42)
			require.EqualValues(p, 42, theirs.Word(4096).Load())
		}
	})
}

// The standIn takes the first hellos and hangs up, as a full backlog would, and then gives way to the node.
func TestEvictedDialerComesAgain(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		standIn := p.takeOver()
		defer standIn.Close()
		go func() {
			for range 3 {
				if socket, err := standIn.Accept(); err == nil {
					_, _ = io.ReadFull(socket, make([]byte, wire.HelloSize))
					socket.Close()
				}
			}
			standIn.Close()
			serve, _, err := p.nodes[1].host.Bind(netip.MustParseAddrPort(sys.Name(p.lanes[0].Addrs(p.listener.Address())[0])))
			if assert.NoError(p, err) {
				serve()
			}
		}()
		a, b := p.connect()
		p.works(a, b, 10)
	})
}
