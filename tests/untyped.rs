//! The layer that bindings use. The device tests cover its streams and communicators.

use std::ptr::NonNull;
use std::sync::Arc;

use farput::gpu::Cpu;
use farput::untyped::{Atomic, AtomicOp, DataType, Host, Returns, Signal, Width};
use farput::{Builder, Compare, Error, HeapKind, Reduction, Result, SignalOp, Slice, bf16};

fn run(body: impl Fn(Host<'_>) -> Result<()> + Sync) {
    let builder = Builder::new().heap_size(1 << 20).platform(Arc::new(Cpu));
    builder.spawn(2, |job| body(Host::new(job, job.context()))).unwrap();
}

#[test]
fn addresses_lead_back_to_their_arrays_on_both_heaps() {
    run(|host| {
        for kind in [HeapKind::Host, HeapKind::Device] {
            let array = host.job().heap(kind)?.alloc::<u8>(100)?;
            let address = host.address_of(array.slice(10..)?).unwrap();
            assert_eq!(host.heap_at(address), Some(kind));
            // SAFETY: the slices are only looked at.
            let find = |len| unsafe { host.bytes_at(address, len) };
            assert_eq!(find(90).map(|bytes| bytes.offset()), Some(array.offset() + 10));
            assert!(find(1 << 40).is_none() && find(usize::MAX).is_none());
        }
        assert_eq!(host.heap_at(std::ptr::from_ref(&host).addr()), None);
        Ok(())
    });
}

#[test]
fn a_put_from_the_device_heap_arrives_before_its_signal() {
    run(|host| {
        let (pe, other) = (host.context(), 1 - host.context().pe());
        let source = host.job().heap(HeapKind::Device)?.alloc::<u8>(8)?;
        let inbox = pe.alloc_zeroed::<u8>(16)?;
        pe.write(&source, &[pe.pe() as u8 + 1; 8])?;
        pe.quiet()?;
        let from =
            std::ptr::with_exposed_provenance_mut(host.address_of((&source).into()).unwrap());
        let (data, variable) = (inbox.slice(..8)?, inbox.slice(8..)?);
        let signal = Some(Signal { variable, op: SignalOp::Add, value: 3 });
        let mut received = [0_u8; 8];
        // SAFETY: both local sides have 8 bytes.
        unsafe {
            host.put(data, NonNull::new(from).unwrap(), signal, other, Returns::WhenDone)?;
            assert_eq!(host.wait_until(variable, DataType::U64, Compare::Ne, 0)?, 3);
            host.get(NonNull::from(&mut received).cast(), data, pe.pe(), Returns::WhenDone)?;
        }
        assert_eq!(received, [other as u8 + 1; 8]);
        pe.barrier_all()
    });
}

#[test]
fn values_are_read_as_their_type_says() {
    run(|host| {
        let (pe, array) = (host.context(), host.context().alloc_zeroed::<u8>(8)?);
        let word = array.slice(..4)?;
        let minus_one = Atomic::new(AtomicOp::Add, Width::Bits32, u64::MAX);
        assert_eq!(host.fetch_atomic(word, minus_one, pe.pe())?, 0);
        assert!(host.test(word, DataType::I32, Compare::Lt, 0)?);
        assert!(!host.test(word, DataType::U32, Compare::Lt, 0)?);
        assert_eq!(host.wait_until(word, DataType::I32, Compare::Ne, 0)?, u32::MAX.into());
        let refusal = host.atomic(array.slice(2..)?, minus_one, 0);
        assert!(matches!(refusal, Err(Error::Misaligned { align: 4, .. })), "{refusal:?}");
        let refusal = host.atomic(array.slice(6..)?, minus_one, 0);
        assert_eq!(refusal, Err(Error::OutOfBounds { need: 4, len: 2 }));
        Ok(())
    });
}

#[test]
fn one_members_misshapen_array_fails_the_reduction_on_all() {
    run(|host| {
        let (pe, team) = (host.context(), host.context().team_world());
        let array = pe.alloc::<bf16>(2)?;
        pe.write(&array, &[bf16::from_f32(1.5); 2])?;
        let bytes = Slice::from(&array).as_bytes();
        let sum = |part| host.reduce(&team, part, part, DataType::Bf16, Reduction::Sum);
        assert!(sum(bytes.slice(..4 - pe.pe())?).is_err());
        sum(bytes)?;
        let mut totals = [bf16::ZERO; 2];
        pe.read(&mut totals, &array)?;
        assert_eq!(totals.map(f32::from), [3.0; 2]);
        Ok(())
    });
}
