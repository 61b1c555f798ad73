package mpi

import (
	"slices"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
)

// MPI's collectives in terms of the core's. What is only copied goes as bytes, since ranks may give it different types.

func (k *carried) call(from, to piece) core.Call {
	return core.Call{Send: from.address, Receive: to.address, Count: max(from.size, to.size) / uint64(k.number.Size()), Type: k.number.Type}
}

func first(pieces []piece) piece {
	if len(pieces) == 0 {
		return piece{}
	}
	return pieces[0]
}

// input returns this rank's one block. For a call in place, that is the received side's ith.
func (k *carried) input(i int) piece {
	if len(k.sent) > 0 {
		return k.sent[0]
	}
	return k.received[i]
}

func broadcast(k *carried) error { return k.Broadcast(k.call(k.input(0), k.input(0)), k.root) }

func reduce(k *carried) error {
	call := k.call(k.input(0), first(k.received))
	if k.has(root) {
		return k.Reduce(call, k.op, k.root)
	}
	return k.AllReduce(call, k.op)
}

// allGather goes by the function, since ranks may lay out a list's blocks differently.
func allGather(k *carried) error {
	if k.receives == each {
		return k.AllGather(k.call(k.input(k.rank), k.received[0]))
	}
	for rank, p := range k.received {
		from := p
		if rank == k.rank {
			from = k.input(rank)
		}
		if err := k.Broadcast(k.call(from, p), rank); err != nil {
			return err
		}
	}
	return nil
}

// reduceScatter in place goes by way of the host, since MPI wants the result where another rank's input is.
func reduceScatter(k *carried) (err error) {
	inputs, result := k.sent, k.received[0]
	if len(inputs) == 0 {
		if inputs, result = k.received, k.received[k.rank]; result.address != inputs[0].address && result.size > 0 {
			k.aside = make([]byte, result.size)
			result.address = addressOf(&k.aside[0])
		}
	}
	areEven := !slices.ContainsFunc(inputs, func(p piece) bool { return p.size != result.size })
	if areEven {
		err = k.ReduceScatter(k.call(inputs[0], result), k.op)
	}
	for rank := 0; rank < k.size && err == nil && !areEven; rank++ {
		to := piece{}
		if rank == k.rank {
			to = result
		}
		err = k.Reduce(k.call(inputs[rank], to), k.op, rank)
	}
	if err != nil || k.aside == nil {
		return err
	}
	if err = k.Wait(); err != nil {
		return err
	}
	return endpoint.Copy(inputs[0].address, result.address, result.size)
}

// exchange takes the collectives in which each block goes from one rank to one other.
func exchange(k *carried) error {
	var transfers []core.Transfer
	sent, inPlace := k.sent, len(k.sent) == 0
	if k.fromRoot {
		inPlace = len(k.received) == 0
	} else if inPlace && !k.toRoot {
		sent = k.received
	}
	for i, p := range slices.Concat(sent, k.received) {
		t := core.Transfer{Peer: i, Sends: i < len(sent), Address: uint64(p.address), Bytes: p.size}
		if !t.Sends {
			t.Peer -= len(sent)
		}
		if (t.Sends && k.toRoot) || (!t.Sends && k.fromRoot) {
			t.Peer = k.root
		}
		if t.Bytes > 0 && (t.Peer != k.rank || !inPlace) {
			transfers = append(transfers, t)
		}
	}
	return k.Exchange(transfers, 0)
}
