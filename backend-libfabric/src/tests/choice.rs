//! Choosing a provider, what is declared for it, and what opening it leaves behind.

use farput_conformance::{Suite, Threads, Verdict};
use farput_core::{AtomicSet, Solo, Transport};

use super::on_loopback;
use crate::library::{Library, action, contained};
use crate::raw::{Domain, Endpoint};
use crate::sys::version;
use crate::{Gpu, Libfabric, Options, Provider};

#[test]
#[ignore = "it needs libfabric"]
fn each_provider_declares_what_it_has() {
    // Under `ofi_rxm`, atomics are messages, which can overtake writes.
    // `udp` claims all atomics in every version, but they work only from 2.5 on.
    let is_recent = Library::get().unwrap().version >= version(2, 5);
    for (provider, fences, has_atomics) in
        [("tcp", false, true), ("shm", true, true), ("udp", true, is_recent)]
    {
        let transport = Libfabric::connect(&on_loopback(provider), &mut Solo).unwrap();
        let declared = transport.capabilities();
        let atomics = if has_atomics { AtomicSet::STANDARD } else { AtomicSet::NONE };
        assert_eq!((declared.fences, declared.target_progress), (fences, true), "{provider}");
        assert_eq!([declared.atomics32, declared.atomics64], [atomics; 2], "{provider}");
    }
}

#[test]
#[ignore = "it needs libfabric"]
fn a_job_on_one_machine_stays_on_loopback() {
    let options = Options { addresses: Vec::new(), ..on_loopback("TCP") };
    assert_eq!(Provider::choose(&options).unwrap().nic(), "lo");
}

#[test]
#[ignore = "it needs libfabric"]
fn a_refusal_says_what_is_missing() {
    for (options, words) in [
        (on_loopback("nonsense"), "no provider among \"nonsense\""),
        (Options { spans_machines: true, ..on_loopback("shm") }, "that leaves this machine"),
        (Options { nics: vec!["l".into()], ..on_loopback("tcp") }, "on l (FARPUT_NIC)"),
        (Options { gpu: Some(Gpu::Cuda(0)), ..on_loopback("tcp") }, "set FARPUT_HEAP=host"),
    ] {
        let refusal = Provider::choose(&options).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
#[ignore = "it needs libfabric"]
fn pes_that_cannot_work_together_fail_with_the_cause() {
    for (providers, words) in [
        (["tcp", "udp"], "but PE 1 has udp;ofi_rxd"),
        (["tcp", "nonsense"], "\"nonsense\""),
        (["shm"; 2], "start the PEs as processes"),
    ] {
        let job = Threads::connecting(2, |pes| {
            Libfabric::connect(&on_loopback(providers[pes.rank()]), pes)
        });
        let verdict = job.run(&Suite::new()).outcomes.remove(0).verdict;
        assert!(matches!(&verdict, Verdict::Failed(cause) if cause.contains(words)), "{verdict:?}");
    }
}

#[test]
#[ignore = "it needs libfabric"]
fn no_signal_handler_of_a_provider_stays_installed() {
    let domain = Domain::open(Provider::choose(&on_loopback("shm")).unwrap()).unwrap();
    let _endpoint = Endpoint::open(&domain, 1).unwrap();
    // Another test may have loaded the library first, so this asks whose code each handler is. It
    // takes the lock so as not to see handlers that another thread is about to remove.
    let object_of = |address: usize| {
        // SAFETY: `dladdr` only looks the address up, and zeros are a valid record.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as _, &mut found) != 0).then_some(found.dli_fbase)
        }
    };
    let program = object_of(on_loopback as *const () as usize);
    let is_foreign = |&signal: &i32| {
        object_of(action(signal).sa_sigaction).is_some_and(|it| Some(it) != program)
    };
    assert_eq!(contained(|| (1..32).filter(is_foreign).collect::<Vec<_>>()), []);
}
