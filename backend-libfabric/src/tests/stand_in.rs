//! Stand-ins for the EFA and CXI providers: the real `tcp` provider under another name, wrapped so
//! that it enforces the rules that their manuals state and `tcp` does not have.
//!
//! A broken rule panics inside a call from C, which ends the test's process with the message.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, OnceLock};

use farput_conformance::{Suite, Threads};
use farput_core::{
    Allocator, Completion, Endpoint, Operation, Peers, Region, Segment, Solo, Start,
    StaticAllocator, Transfer, Transport,
};

use super::on_loopback;
use crate::library::Library;
use crate::sys::*;
use crate::{Gpu, Libfabric, Options, Provider, lock};

#[derive(Clone, Copy)]
struct Rules {
    name: &'static CStr,
    mr_mode: c_int,
}

/// EFA wants every local buffer registered, and CXI wants registrations bound to an endpoint.
const EFA: Rules = Rules { name: c"efa", mr_mode: FI_MR_LOCAL };
const CXI: Rules = Rules { name: c"cxi", mr_mode: FI_MR_ENDPOINT };

struct Registered {
    addresses: std::ops::Range<usize>,
    key: u64,
    descriptor: usize,
    endpoint: Option<usize>,
}

struct State {
    rules: Rules,
    /// The real function table behind each wrapped one, by their addresses.
    real_tables: BTreeMap<usize, usize>,
    registrations: BTreeMap<usize, Registered>,
    /// The interface and number of the last GPU whose memory was registered.
    gpu: Option<(c_int, u64)>,
    refusals_of_shm: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    rules: EFA,
    real_tables: BTreeMap::new(),
    registrations: BTreeMap::new(),
    gpu: None,
    refusals_of_shm: 0,
});

fn real_provider() -> &'static Provider {
    static TCP: OnceLock<Provider> = OnceLock::new();
    TCP.get_or_init(|| Provider::choose(&on_loopback("tcp")).unwrap())
}

/// Points `table` at a changed copy of itself. Every table begins with its size.
unsafe fn wrap<T>(table: &mut *const T, change: impl FnOnce(&mut T)) {
    // SAFETY: the table has the size that it states, and the copy has room for any.
    unsafe {
        let copy = Box::leak(Box::new([0_usize; 64])).as_mut_ptr();
        copy.cast::<u8>().copy_from(table.cast(), *table.cast::<usize>());
        change(&mut *copy.cast());
        lock(&STATE).real_tables.insert(copy.addr(), table.expose_provenance());
        *table = copy.cast();
    }
}

unsafe fn real<T>(table: *const T) -> &'static T {
    // SAFETY: `wrap` has recorded this table, which is one of the provider's statics.
    unsafe { &*ptr::with_exposed_provenance(lock(&STATE).real_tables[&table.addr()]) }
}

/// Defines functions with C's ABI, whose arguments are valid as libfabric's manual demands.
macro_rules! wrappers {
    ($(fn $name:ident($($argument:tt)*) -> $result:ty $body:block)*) => {$(
        unsafe extern "C" fn $name($($argument)*) -> $result {
            // SAFETY: the caller passes what the real function takes.
            unsafe { $body }
        }
    )*};
}

wrappers! {
    fn getinfo(_v: u32, _n: *const c_char, _s: *const c_char, _f: u64, hints: *const fi_info, out: *mut *mut fi_info) -> c_int {
        let Rules { name, mr_mode } = lock(&STATE).rules;
        if (*(*hints).domain_attr).mr_mode & mr_mode != mr_mode {
            return -libc::ENODATA;
        }
        *out = (real_provider().library.dupinfo)(real_provider().as_ptr());
        let (info, fabric) = (&mut **out, &mut *(**out).fabric_attr);
        libc::free(std::mem::replace(&mut fabric.prov_name, libc::strdup(name.as_ptr())).cast());
        info.caps |= (*hints).caps & FI_HMEM;
        (*info.domain_attr).mr_mode |= mr_mode;
        0
    }

    fn fabric(_attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: Ptr) -> c_int {
        assert_eq!((real_provider().library.fabric)(real_provider().info().fabric_attr, out, context), 0);
        wrap(&mut (**out).ops, |ops| ops.domain = domain);
        0
    }

    fn domain(fabric: *mut fid_fabric, _info: *mut fi_info, out: *mut *mut fid_domain, context: Ptr) -> c_int {
        assert_eq!((real((*fabric).ops).domain)(fabric, real_provider().as_ptr(), out, context), 0);
        wrap(&mut (**out).ops, |ops| ops.endpoint = endpoint);
        wrap(&mut (**out).mr, |ops| ops.regattr = register);
        0
    }

    fn endpoint(domain: *mut fid_domain, _info: *mut fi_info, out: *mut *mut fid_ep, context: Ptr) -> c_int {
        assert_eq!((real((*domain).ops).endpoint)(domain, real_provider().as_ptr(), out, context), 0);
        wrap(&mut (**out).fid.ops, |ops| ops.close = close);
        wrap(&mut (**out).ops, |ops| ops.setopt = set_option);
        wrap(&mut (**out).rma, |ops| (ops.writemsg, ops.readmsg) = (write, read));
        0
    }

    fn set_option(_ep: *mut fid, _level: c_int, option: c_int, value: *const c_void, _len: usize) -> c_int {
        assert!(option == FI_OPT_SHARED_MEMORY_PERMITTED && !*value.cast::<bool>());
        lock(&STATE).refusals_of_shm += 1;
        0
    }

    fn register(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
        let mut on_host = Padded::<fi_mr_attr>::zeroed();
        // `tcp` gives a key only to memory that peers may reach, and `ofi_rxm` needs one.
        let access = (*attr).access | FI_REMOTE_READ;
        on_host.fields = fi_mr_attr { iface: 0, device: 0, access, ..*attr };
        let real = real((*domain.cast::<fid_domain>()).mr).regattr;
        assert_eq!(real(domain, on_host.as_ptr(), flags, out), 0);
        let (mr, range) = (&mut **out, *(*attr).mr_iov);
        wrap(&mut mr.fid.ops, |ops| (ops.close, ops.bind, ops.control) = (close, bind, enable));
        let (mut state, start) = (lock(&STATE), range.iov_base.addr());
        let (addresses, descriptor) = (start..start + range.iov_len, mr.mem_desc.addr());
        let registered = Registered { addresses, key: mr.key, descriptor, endpoint: None };
        state.registrations.insert((*out).addr(), registered);
        state.gpu = state.gpu.or(Some(((*attr).iface, (*attr).device)).filter(|gpu| gpu.0 != 0));
        if state.rules.mr_mode & FI_MR_ENDPOINT != 0 {
            // This is `FI_KEY_NOTAVAIL`, which the key is until the registration is enabled.
            mr.key = u64::MAX;
        }
        0
    }

    fn bind(mr: *mut fid, endpoint: *mut fid, _flags: u64) -> c_int {
        assert!(!(*endpoint).ops.is_null());
        lock(&STATE).registrations.get_mut(&mr.addr()).unwrap().endpoint = Some(endpoint.addr());
        0
    }

    fn enable(mr: *mut fid, command: c_int, _argument: Ptr) -> c_int {
        let registered = &lock(&STATE).registrations[&mr.addr()];
        assert!(command == FI_ENABLE && registered.endpoint.is_some(), "it must be bound first");
        (*mr.cast::<fid_mr>()).key = registered.key;
        0
    }

    fn close(object: *mut fid) -> c_int {
        let mut state = lock(&STATE);
        state.registrations.remove(&object.addr());
        let is_bound = state.registrations.values().any(|it| it.endpoint == Some(object.addr()));
        assert!(!is_bound, "an endpoint must be closed after its registrations");
        drop(state);
        (real((*object).ops).close)(object)
    }

    fn write(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
        check_descriptor(*(*message).msg_iov, *(*message).desc);
        (real((*ep).rma).writemsg)(ep, message, flags)
    }

    fn read(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
        check_descriptor(*(*message).msg_iov, *(*message).desc);
        (real((*ep).rma).readmsg)(ep, message, flags)
    }
}

fn check_descriptor(buffer: libc::iovec, descriptor: Ptr) {
    let (state, first) = (lock(&STATE), buffer.iov_base.addr());
    let covers = |it: &Registered| {
        it.descriptor == descriptor.addr()
            && it.addresses.contains(&first)
            && first + buffer.iov_len <= it.addresses.end
    };
    let is_fine =
        state.rules.mr_mode & FI_MR_LOCAL == 0 || state.registrations.values().any(covers);
    assert!(is_fine, "a local buffer must come with the descriptor of its registration");
}

fn connect(
    options: &Options,
    pes: &mut dyn farput_core::Bootstrap,
) -> farput_core::Result<Libfabric> {
    let library = Library { getinfo, fabric, ..real_provider().library };
    Libfabric::connect_to(Provider::choose_from(library, options), options, pes)
}

/// Puts into a segment that is described as a GPU's, but lies on the host.
fn put_to_a_gpu(options: Options) {
    let transport = connect(&Options { gpu: Some(Gpu::Hip(3)), ..options }, &mut Solo).unwrap();
    let has_atomics = transport.capabilities().atomics64 != farput_core::AtomicSet::NONE;
    assert_eq!(has_atomics, lock(&STATE).rules.name == CXI.name);
    let mut bytes = [0; 128];
    let word =
        StaticAllocator::new(&mut bytes).allocate(Layout::new::<u64>()).unwrap().host.unwrap();
    let segment = Segment::new(2, Region::on_device(word.as_ptr().expose_provenance() as u64, 8));
    let store = Operation::new(0, segment.start, Transfer::Store { value: 77, len: 8 }, 1);
    let mut endpoint = transport.open().unwrap();
    // SAFETY: the word outlives its attachment, and the store lies within it.
    unsafe {
        transport.attach(&segment, &mut Solo).unwrap();
        while endpoint.start(&store).unwrap() == Start::Busy {}
        while !endpoint.test(Peers::All, 1, Completion::Remote).unwrap() {}
        transport.detach(&segment);
        assert_eq!(NonNull::cast::<u64>(word).read(), 77);
    }
    assert_eq!(lock(&STATE).gpu.take(), Some((FI_HMEM_ROCR, 3)));
}

#[test]
#[ignore = "it needs libfabric"]
fn the_rules_of_efa_and_cxi_are_kept() {
    for rules in [EFA, CXI] {
        lock(&STATE).rules = rules;
        let options = on_loopback(rules.name.to_str().unwrap());
        let suite = Suite::new().only(["rma/", "memory/segments", "collective/broadcast"]);
        Threads::connecting(2, |pes| connect(&options, pes)).run(&suite).assert_passed();
        put_to_a_gpu(options);
        let mut state = lock(&STATE);
        assert!(state.registrations.is_empty());
        assert_eq!(std::mem::take(&mut state.refusals_of_shm) > 0, rules.name == EFA.name);
    }
}
