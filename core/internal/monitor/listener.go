package monitor

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/hetlink/hetlink/internal/sys"
)

// maxClients bounds the descriptors that those who watch can take from the job.
const maxClients = 8

// listener gives net/http sockets that no forked child keeps.
type listener struct {
	socket *sys.Socket
	admits func(*sys.Socket) bool
	room   chan struct{}
}

func (l listener) Accept() (net.Conn, error) {
	for {
		l.room <- struct{}{}
		socket, err := l.socket.Accept()
		switch {
		case err == nil && l.admits(socket):
			return conn{socket, sync.OnceFunc(func() { <-l.room })}, nil
		case err == nil:
			socket.Close()
		case errors.Is(err, os.ErrClosed):
			return nil, net.ErrClosed
		default: // descriptors may come back
			time.Sleep(time.Second)
		}
		<-l.room
	}
}

func (l listener) Close() error {
	l.socket.Close()
	return nil
}

func (listener) Addr() net.Addr { return new(net.UnixAddr) }

type conn struct {
	*sys.Socket
	leave func()
}

func (c conn) Close() error {
	c.Socket.Close()
	c.leave()
	return nil
}

func (conn) LocalAddr() net.Addr  { return new(net.UnixAddr) }
func (conn) RemoteAddr() net.Addr { return new(net.UnixAddr) }
