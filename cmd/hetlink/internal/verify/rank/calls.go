package rank

import (
	"cmp"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/tests/reference"
)

func (r *rank) call(count int, t core.Type) core.Call {
	return core.Call{Send: uintptr(r.send.Address), Receive: uintptr(r.receive.Address), Count: uint64(count), Type: t, Stream: r.stream.Handle()}
}

// shape has another root each time.
func (r *rank) shape(c collective, count int) shape {
	if c.sendsAll || c.receivesAll {
		count = max(count/r.Size, 1)
	}
	s := shape{r.Rank, r.Size, r.turn % r.Size, count * wordSize, r.call(count, core.Uint32)}
	if c.inPlace {
		s.call.Send = s.call.Receive
	}
	return s
}

// noise is what one rank has in this turn.
func (r *rank) noise(size, rank int) []byte { return reference.Noise(size, r.turn<<12|rank) }

// prepare fills the buffers anew, and returns the check of the result.
func (r *rank) prepare(c collective, s shape) (check func() error, err error) {
	size, inputs, source := s.share, make([][]byte, r.Size), r.send
	if c.sendsAll {
		size *= r.Size
	}
	if c.inPlace {
		source = r.receive
	}
	r.turn++
	for i := range inputs {
		inputs[i] = r.noise(size, i)
	}
	check, err = r.spoil(c.want(s, inputs))
	return check, cmp.Or(err, source.Store(inputs[r.Rank]))
}

// complete waits for a call that has been made, and checks it.
func (r *rank) complete(made error, check func() error) error {
	if made == nil {
		made = r.await(r.comm.Err)
	}
	if made != nil {
		return made
	}
	return check()
}

// checked has enqueue make a call on fresh data.
func (r *rank) checked(c collective, s shape, enqueue func() error) error {
	check, err := r.prepare(c, s)
	if err != nil {
		return err
	}
	return r.complete(enqueue(), check)
}

func (r *rank) try(c collective, count int) error {
	s := r.shape(c, count)
	r.begin("%s of %d uint32", c.name, s.call.Count)
	return r.checked(c, s, func() error { return c.run(r.comm, s) })
}

func (r *rank) everyCollective() error {
	for _, c := range collectives {
		for _, count := range []int{few, 1021, some} {
			if err := r.try(c, count); err != nil {
				return err
			}
		}
	}
	if err := r.try(allReduce, many); err != nil {
		return err
	}
	if r.Size == 2 { // among more, the order of an average's roundings would show
		if err := r.everyTypeAndOperation(); err != nil {
			return err
		}
	}
	return r.finish()
}

func (r *rank) everyTypeAndOperation() error {
	const count = 1021
	for _, e := range reference.Elements {
		if core.Type(e.Code) == core.Float64 && !r.Doubles {
			continue
		}
		for op, name := range []string{reference.Sum: "sum", reference.Prod: "prod", reference.Max: "max", reference.Min: "min", reference.Avg: "avg"} {
			r.begin("all_reduce (%s) of %d %s", name, count, e.Name)
			inputs, want := e.Problem(e.Exact, r.Size, count, op)
			check, err := r.spoil(want)
			if err = cmp.Or(err, r.send.Store(inputs[r.Rank])); err == nil {
				err = r.complete(r.comm.AllReduce(r.call(count, core.Type(e.Code)), core.Op(op)), check)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
