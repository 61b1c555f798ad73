package verbs

import (
	"testing"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
)

func TestDeclarationsMatchTheHeader(t *testing.T) {
	var (
		d  deviceHead
		c  contextHead
		da deviceAttributes
		pa portAttributes
		m  memoryHead
		pr pairRequest
		a  pairAttributes
		s  Span
		r  receiveRequest
		w  sendRequest
		wc Completion
		g  GID
	)
	values := map[string]uintptr{
		"IBV_GID_TYPE_IB": InfiniBand, "IBV_GID_TYPE_ROCE_V1": RoCEv1, "IBV_GID_TYPE_ROCE_V2": RoCEv2,
		"IBV_ACCESS_LOCAL_WRITE": uintptr(LocalWrite), "IBV_ACCESS_REMOTE_WRITE": uintptr(RemoteWrite), "IBV_ACCESS_REMOTE_READ": uintptr(RemoteRead),
		"IBV_WR_RDMA_WRITE": uintptr(Write), "IBV_WR_SEND_WITH_IMM": uintptr(Send), "IBV_WR_RDMA_READ": uintptr(Read),
		"IBV_TRANSPORT_IB": transportIB, "IBV_PORT_ACTIVE": portActive, "IBV_LINK_LAYER_ETHERNET": linkLayerEthernet, "IBV_FORK_UNNEEDED": forkUnneeded,
		"IBV_QPT_RC": reliableConnected, "IBV_SEND_SIGNALED": signaled, "IBV_SEND_INLINE": inline, "IBV_WC_RETRY_EXC_ERR": statusRetriesExceeded,
		"IBV_QPF_GRH_REQUIRED": portNeedsGRH, "IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateReceiving, "IBV_QPS_RTS": stateSending,
		"(IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)":                                                            toInit,
		"(IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)": toReceiving,
		"(IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)":                   toSending,
		"IBV_ACCESS_RELAXED_ORDERING": uintptr(Relaxed), "IBV_EVENT_DEVICE_FATAL": eventDeviceFatal, "IBV_EVENT_PORT_ERR": eventPortDown,
		"(sizeof(struct ibv_port_attr) <= 64)": 1, "64": unsafe.Sizeof(pa),
	}
	for name, size := range map[string]uintptr{
		"device": unsafe.Sizeof(d), "device_attr": unsafe.Sizeof(da), "qp_init_attr": unsafe.Sizeof(pr), "qp_attr": unsafe.Sizeof(a), "sge": unsafe.Sizeof(s),
		"recv_wr": unsafe.Sizeof(r), "send_wr": unsafe.Sizeof(w), "wc": unsafe.Sizeof(wc), "gid_entry": unsafe.Sizeof(g),
		"ece": unsafe.Sizeof(ECE{}), "async_event": unsafe.Sizeof(asyncEvent{}),
	} {
		values["sizeof(struct ibv_"+name+")"] = size
	}
	for field, offset := range map[string]uintptr{
		"device, transport_type": unsafe.Offsetof(d.transport), "device, name": unsafe.Offsetof(d.name), "device, ibdev_path": unsafe.Offsetof(d.sysfs),
		"context, ops.poll_cq": unsafe.Offsetof(c.poll), "context, ops.req_notify_cq": unsafe.Offsetof(c.notify),
		"context, ops.post_send": unsafe.Offsetof(c.postSend), "context, ops.post_recv": unsafe.Offsetof(c.postReceive),
		"context, cmd_fd": unsafe.Offsetof(c.commandFD), "context, async_fd": unsafe.Offsetof(c.eventFD),
		"device_attr, phys_port_cnt": unsafe.Offsetof(da.ports), "comp_channel, fd": unsafe.Offsetof(channelHead{}.fd), "qp, qp_num": unsafe.Offsetof(pairHead{}.number),
		"port_attr, state": unsafe.Offsetof(pa.state), "port_attr, active_mtu": unsafe.Offsetof(pa.mtu), "port_attr, gid_tbl_len": unsafe.Offsetof(pa.gids),
		"port_attr, flags": unsafe.Offsetof(pa.flags), "qp_attr, ah_attr.sl": unsafe.Offsetof(a.level), "port_attr, lid": unsafe.Offsetof(pa.lid), "port_attr, link_layer": unsafe.Offsetof(pa.linkLayer),
		"mr, lkey": unsafe.Offsetof(m.local), "mr, rkey": unsafe.Offsetof(m.remote),
		"qp_init_attr, send_cq": unsafe.Offsetof(pr.sendQueue), "qp_init_attr, recv_cq": unsafe.Offsetof(pr.receiveQueue),
		"qp_init_attr, cap.max_send_wr": unsafe.Offsetof(pr.sends), "qp_init_attr, cap.max_recv_wr": unsafe.Offsetof(pr.receives),
		"qp_init_attr, cap.max_send_sge": unsafe.Offsetof(pr.sendParts), "qp_init_attr, cap.max_recv_sge": unsafe.Offsetof(pr.receiveParts),
		"qp_init_attr, cap.max_inline_data": unsafe.Offsetof(pr.inline), "qp_init_attr, qp_type": unsafe.Offsetof(pr.kind),
		"qp_attr, qp_state": unsafe.Offsetof(a.state), "qp_attr, path_mtu": unsafe.Offsetof(a.mtu), "qp_attr, rq_psn": unsafe.Offsetof(a.receivePSN),
		"qp_attr, sq_psn": unsafe.Offsetof(a.sendPSN), "qp_attr, dest_qp_num": unsafe.Offsetof(a.peer), "qp_attr, qp_access_flags": unsafe.Offsetof(a.access),
		"qp_attr, ah_attr.grh.dgid": unsafe.Offsetof(a.gid), "qp_attr, ah_attr.grh.sgid_index": unsafe.Offsetof(a.gidIndex),
		"qp_attr, ah_attr.grh.hop_limit": unsafe.Offsetof(a.hops), "qp_attr, ah_attr.grh.traffic_class": unsafe.Offsetof(a.class),
		"qp_attr, ah_attr.dlid": unsafe.Offsetof(a.lid), "qp_attr, ah_attr.is_global": unsafe.Offsetof(a.global), "qp_attr, ah_attr.port_num": unsafe.Offsetof(a.routePort),
		"qp_attr, max_rd_atomic": unsafe.Offsetof(a.reads), "qp_attr, max_dest_rd_atomic": unsafe.Offsetof(a.peerReads),
		"qp_attr, min_rnr_timer": unsafe.Offsetof(a.rnrTimer), "qp_attr, port_num": unsafe.Offsetof(a.port), "qp_attr, timeout": unsafe.Offsetof(a.timeout),
		"qp_attr, retry_cnt": unsafe.Offsetof(a.retries), "qp_attr, rnr_retry": unsafe.Offsetof(a.notReadyRetries),
		"qp_attr, pkey_index": unsafe.Offsetof(a.pkey), "ece, options": unsafe.Offsetof(ECE{}.Options), "async_event, event_type": unsafe.Offsetof(asyncEvent{}.kind),
		"sge, length": unsafe.Offsetof(s.Length), "sge, lkey": unsafe.Offsetof(s.Key),
		"recv_wr, next": unsafe.Offsetof(r.next), "recv_wr, sg_list": unsafe.Offsetof(r.span), "recv_wr, num_sge": unsafe.Offsetof(r.spans),
		"send_wr, next": unsafe.Offsetof(w.next), "send_wr, sg_list": unsafe.Offsetof(w.span), "send_wr, num_sge": unsafe.Offsetof(w.spans),
		"send_wr, opcode": unsafe.Offsetof(w.opcode), "send_wr, send_flags": unsafe.Offsetof(w.flags), "send_wr, imm_data": unsafe.Offsetof(w.immediate),
		"send_wr, wr.rdma.remote_addr": unsafe.Offsetof(w.address), "send_wr, wr.rdma.rkey": unsafe.Offsetof(w.key),
		"wc, status": unsafe.Offsetof(wc.status), "wc, byte_len": unsafe.Offsetof(wc.Length), "wc, imm_data": unsafe.Offsetof(wc.immediate),
		"gid_entry, gid_index": unsafe.Offsetof(g.Index), "gid_entry, port_num": unsafe.Offsetof(g.Port),
		"gid_entry, gid_type": unsafe.Offsetof(g.Kind), "gid_entry, ndev_ifindex": unsafe.Offsetof(g.Interface),
	} {
		values["offsetof(struct ibv_"+field+")"] = offset
	}
	// The header hides one of the exported functions behind a macro.
	prelude := "#include <infiniband/verbs.h>\n#undef ibv_query_port\n"
	drivertest.Check(t, prelude, library.Funcs, values, "-isystem", drivertest.Dep(t, "verbs/usr/include"))
}

func TestTheRealLibraryHasEveryFunction(t *testing.T) {
	drivertest.Exports(t, drivertest.Dep(t, "verbs/usr/lib/x86_64-linux-gnu/"+soname), library.Funcs)
}
