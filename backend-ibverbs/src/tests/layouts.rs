//! Structures and constants that were written by hand, here or in `rdma-sys`, against rdma-core's
//! headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use rdma_sys::*;

use crate::nic::extended::IS_EXTENDED;
use crate::nic::mlx5::library::{self, Mlx5Cq, Mlx5Obj, Mlx5Qp, Mlx5QpInitAttr};
use crate::nic::survey::{ETHERNET, HEADER_REQUIRED};

/// Our structure's offsets, each under the name that `mlx5dv.h` gives the field.
macro_rules! offsets {
    ($ours:ty, $theirs:literal: $($($field:ident).+ $(as $name:literal)?),*) => {
        [$((
            format!("offsetof(struct {}, {})", $theirs, [$($name,)? stringify!($($field).+)][0]),
            offset_of!($ours, $($field).+),
        )),*].to_vec()
    };
}

fn agrees_with_header(claims: &[(String, usize)]) -> bool {
    let cc = Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn();
    let asserts: String = claims
        .iter()
        .map(|(theirs, ours)| format!("_Static_assert(({theirs}) == {ours}UL);\n"))
        .collect();
    let mut cc = cc.unwrap();
    write!(cc.stdin.take().unwrap(), "#include <infiniband/mlx5dv.h>\n{asserts}").unwrap();
    cc.wait().unwrap().success()
}

#[test]
fn layouts_and_flags_are_those_of_mlx5dv_h() {
    let others = [
        ("sizeof(struct mlx5dv_qp_init_attr)", size_of::<Mlx5QpInitAttr>()),
        ("sizeof(struct mlx5dv_cq)", size_of::<Mlx5Cq>()),
        ("MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS", library::WITH_CREATE_FLAGS as usize),
        ("MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE", library::NO_SCATTER_TO_COMPLETION as usize),
        ("MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ", library::PAIR_AND_COMPLETIONS as usize),
        ("MLX5_SND_DBR", library::SEND_RECORD),
    ];
    let claims = [
        offsets!(Mlx5QpInitAttr, "mlx5dv_qp_init_attr": comp_mask, create_flags, send_ops_flags),
        offsets!(Mlx5Qp, "mlx5dv_qp": dbrec, sq.buf, sq.wqe_cnt, sq.stride, bf.reg, bf.size, comp_mask),
        offsets!(Mlx5Cq, "mlx5dv_cq": buf, dbrec, cqe_cnt, cqe_size, comp_mask),
        offsets!(Mlx5Obj, "mlx5dv_obj":
            qp_in as "qp.in", qp_out as "qp.out", cq_in as "cq.in", cq_out as "cq.out"),
        others.map(|(theirs, ours)| (theirs.into(), ours)).to_vec(),
    ];
    assert!(agrees_with_header(&claims.concat()));
    assert!(!agrees_with_header(&[(
        "sizeof(struct mlx5_cqe64) /* this one must fail */".into(),
        65
    )]));
}

#[test]
fn layouts_and_flags_are_those_of_verbs_h() {
    let others = [
        ("sizeof(struct ibv_wc)", size_of::<ibv_wc>()),
        ("sizeof(struct ibv_send_wr)", size_of::<ibv_send_wr>()),
        ("sizeof(struct ibv_qp_attr)", size_of::<ibv_qp_attr>()),
        ("sizeof(struct verbs_context)", size_of::<verbs_context>()),
        ("(uintptr_t)__VERBS_ABI_IS_EXTENDED", IS_EXTENDED),
        ("IBV_LINK_LAYER_ETHERNET", ETHERNET.into()),
        ("IBV_QPF_GRH_REQUIRED", HEADER_REQUIRED.into()),
    ];
    let claims = [
        offsets!(ibv_wc, "ibv_wc": wr_id, status, vendor_err),
        offsets!(ibv_send_wr, "ibv_send_wr": wr_id, next, sg_list, num_sge, opcode, send_flags,
            wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.compare_add, wr.atomic.swap, wr.atomic.rkey),
        offsets!(ibv_qp_attr, "ibv_qp_attr": ah_attr.grh.dgid, ah_attr.grh.sgid_index,
            ah_attr.grh.hop_limit, ah_attr.grh.traffic_class, ah_attr.dlid, ah_attr.sl,
            ah_attr.is_global, ah_attr.port_num, pkey_index, port_num, timeout, retry_cnt),
        offsets!(ibv_context, "ibv_context": ops.poll_cq, ops.post_send, abi_compat),
        offsets!(ibv_qp, "ibv_qp": context, qp_num),
        offsets!(verbs_context, "verbs_context": alloc_td, dealloc_td, alloc_parent_domain, sz, context),
        others.map(|(theirs, ours)| (theirs.into(), ours)).to_vec(),
    ];
    assert!(agrees_with_header(&claims.concat()));
}
