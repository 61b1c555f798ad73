package ucxtl

import (
	"fmt"

	"github.com/hetlink/hetlink/core"
)

// The tags of the messages on a connection. docs/wire-format.md has their layouts.
const (
	tagHello    = 40 // the dialer's name
	tagMoved    = 48 // the last on a connection that its dialer gives up
	tagResumes  = 49 // and before its messages on the one that it goes on with
	tagQuestion = 50 // has the worker had the messages so far?
	tagHeard    = 51 // the answer, once it has
	tagMessage  = 64 // plus its id
)

var (
	errMoved    = fmt.Errorf("%w: the peer gave up its connection for one that is gone", core.ErrRemote)
	errProtocol = fmt.Errorf("%w: a peer of the UCX transport broke its protocol", core.ErrRemote)
)
