package handshake

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/shm"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
	"github.com/hetlink/hetlink/tests/harness"
)

// interrupted is a lane on which something happens just as it relistens.
type interrupted struct {
	lane.Dialable
	meanwhile func()
}

func (l *interrupted) Relisten(self *wire.Address, open []*sys.Socket) []*sys.Socket {
	l.meanwhile()
	return l.Dialable.Relisten(self, open)
}

func TestWithdrawnSocketDoesNotComeBack(t *testing.T) {
	for name, leave := range map[string]func(*Host){"withdraw": (*Host).Withdraw, "close": (*Host).Close} {
		t.Run(name, func(t *testing.T) {
			dir, left := harness.SocketDir(t), make(chan struct{})
			ln := &interrupted{Dialable: &shm.Lane{Dir: dir}}
			h, err := Listen([]lane.Dialable{ln}, Options{Timeout: time.Minute}, nil)
			require.NoError(t, err)
			defer h.Close()
			ln.meanwhile = func() {
				ln.meanwhile = func() {}
				go func() { leave(h); close(left) }()
				time.Sleep(20 * time.Millisecond)
			}
			h.Relisten()
			<-left
			h.fresh = time.Time{}
			h.Relisten()
			sockets, err := filepath.Glob(filepath.Join(dir, "*.sock"))
			require.NoError(t, err)
			require.Empty(t, sockets)
		})
	}
}
