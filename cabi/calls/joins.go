package calls

import "cmp"

// Joins is the calls of one thread that make communicators, perhaps several ranks of one.
type Joins struct{ queues map[any][]func() error }

// Add takes a call, and the communicator that it derives from or else nil. The
// children of one parent are made in the order of their calls, which is how ranks tell them apart.
func (j *Joins) Add(parent *Communicator, join func() error) {
	var key any = parent
	if parent == nil {
		key = len(j.queues)
	}
	if j.queues == nil {
		j.queues = map[any][]func() error{}
	}
	j.queues[key] = append(j.queues[key], join)
}

// Run makes the calls, forgets them, and returns the first error.
func (j *Joins) Run() error {
	if len(j.queues) == 0 { // as in most groups, and before the workers are allocated
		return nil
	}
	var all workers
	for _, queue := range j.queues {
		all.add(func() (err error) {
			for _, join := range queue {
				err = cmp.Or(err, join())
			}
			return err
		})
	}
	j.queues = nil
	return all.run()
}
