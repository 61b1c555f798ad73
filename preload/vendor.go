package preload

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/internal/config"
)

// joinVendors makes the communicators that are the vendor's, in a group of its own if there are several.
func joinVendors(inits []*initCall) error {
	inits = slices.DeleteFunc(inits, func(in *initCall) bool { return in.vendorID == nil })
	switch len(inits) {
	case 0:
		return nil
	case 1:
		return inits[0].joinVendor()
	}
	err := inits[0].library.Call("ncclGroupStart")
	for _, in := range inits {
		err = cmp.Or(err, nccl.Begun(in.joinVendor()))
	}
	return cmp.Or(err, inits[0].library.Call("ncclGroupEnd"))
}

func (in *initCall) joinVendor() (err error) {
	if !in.vendorsOwn {
		_, show := config.HideCommID()
		defer show()
	}
	useErr := in.member.Device.Use(func() {
		err = in.library.Init(unsafe.Pointer(in.out), in.vendorID, in.member.Rank, in.member.Size)
	})
	if *in.out != 0 {
		givenOut.Store(*in.out, nil)
	}
	return cmp.Or(useErr, err)
}
