package rank

import (
	"errors"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/inspect"
)

// graphs replays each collective on fresh data, with an eager call between the replays.
func (r *rank) graphs() error {
	for _, c := range collectives {
		s := r.shape(c, some)
		eager := func() error { return c.run(r.comm, s) }
		r.begin("%s before its capture", c.name) // as PyTorch warms up
		if err := r.checked(c, s, eager); err != nil {
			return err
		}
		r.begin("capturing %s", c.name)
		replay, destroy, err := r.stream.(inspect.Capturer).Capture(eager)
		if errors.Is(err, core.ErrUnsupported) {
			return skipped{err}
		} else if err != nil {
			return err
		}
		for i, enqueue := range []func() error{replay, eager, replay} {
			r.begin("%s, call %d of a replay, an eager one and a replay", c.name, i+1)
			if err := r.checked(c, s, enqueue); err != nil {
				return err
			}
		}
		if err := destroy(); err != nil {
			return err
		}
	}
	return r.finish()
}
